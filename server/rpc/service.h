// Connects gRPC calls to their handlers.
#pragma once

#include <memory>

#include "server/rpc/service_context.h"

namespace grpc {
class Service;
}

namespace narrowcast::server {

// `context` must outlive the service.
std::unique_ptr<grpc::Service> MakeService(const ServiceContext& context);

}  // namespace narrowcast::server
