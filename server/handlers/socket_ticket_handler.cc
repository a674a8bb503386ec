// The handler of CreateSocketTicket.
#include "server/handlers/handler.h"

namespace narrowcast::server {
namespace {

class SocketTicketHandler
    : public TypedHandler<v1::CreateSocketTicketRequest, v1::CreateSocketTicketResponse> {
 public:
  using TypedHandler::TypedHandler;

  absl::StatusOr<WorkItem> ValidateRequest(const Caller& caller) override {
    if (caller.is_behind_proxy || context_.tickets.socket_name().empty()) return WorkItem{};
    response_.set_socket(context_.tickets.socket_name());
    response_.set_ticket(context_.tickets.Create(caller));
    response_.set_max_packet_bytes(GetMaxPacketBytes(context_.options));
    return WorkItem{};
  }
};

}  // namespace

std::unique_ptr<Handler> MakeSocketTicketHandler(const HandlerContext& context) {
  return std::make_unique<SocketTicketHandler>(context);
}

}  // namespace narrowcast::server
