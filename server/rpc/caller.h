#pragma once

#include <string>

#include "server/scheduling/fair_queue.h"

namespace narrowcast::server {

// The identity and the credentials of a call.
struct Caller {
  ClientId client = 0;
  std::string authorization;     // The header's value. Empty if the server needs no token.
  bool is_behind_proxy = false;  // The call has the header narrowcast-client.
};

}  // namespace narrowcast::server
