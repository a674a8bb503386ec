// A real server that runs in the test process.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "narrowcast/client.h"
#include "narrowcast/server.h"

namespace narrowcast {

// Listens on an unused loopback port by default, and aborts if the server cannot start.
class TestServer {
 public:
  explicit TestServer(std::shared_ptr<Backend> backend, ServerOptions options = {});

  const std::string& address() const { return options_.listen.front(); }
  Client Connect(const ClientOptions& options = {}) const;
  ServerUsage usage() const { return server_->usage(); }

  absl::Status Preload() const { return server_->Preload(); }
  absl::Status ReplaceWeights(absl::StatusOr<std::shared_ptr<const WeightSource>> weights) const {
    return server_->ReplaceWeights(std::move(weights));
  }

  // Returns whether the queues and the work memory become empty within the timeout of WaitUntil. A
  // client can receive its response before the server has released the call's resources.
  bool WaitUntilIdle() const;

  // Stop discards every bank, and Start binds the same port again.
  void Stop() { server_.reset(); }
  void Start();

 private:
  std::shared_ptr<Backend> backend_;
  ServerOptions options_;
  std::unique_ptr<Server> server_;
};

// Polls `condition` until it is true, and returns false after a timeout of 20 seconds.
bool WaitUntil(absl::FunctionRef<bool()> condition);

}  // namespace narrowcast
