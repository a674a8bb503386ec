#include "server/rpc/service.h"

#include <grpcpp/impl/proto_utils.h>
#include <grpcpp/impl/server_callback_handlers.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>

#include <chrono>
#include <deque>
#include <string_view>

#include "narrowcast/status_macros.h"
#include "narrowcast/wire/status.h"
#include "server/rpc/call_runner.h"
#include "server/rpc/connection.h"
#include "server/rpc/request_size_check.h"

namespace narrowcast::server {
namespace {

using Serializer = grpc::SerializationTraits<google::protobuf::MessageLite>;

enum class RpcKind {
  kUnary,
  kClientStream,  // Many requests, then one response.
  kBidiStream,    // A sequence of unary calls on one stream.
};

struct RpcDefinition {
  const char* path;
  std::unique_ptr<Handler> (*make_handler)(const HandlerContext&);
  RpcKind kind = RpcKind::kUnary;
  bool uses_info_budget = false;
};

constexpr RpcDefinition kRpcs[] = {
    {"/narrowcast.v1.NarrowcastService/Quantize", MakeQuantizeHandler},
    {"/narrowcast.v1.NarrowcastService/Dequantize", MakeDequantizeHandler},
    {"/narrowcast.v1.NarrowcastService/PlanarLinear", MakeLinearHandler},
    {"/narrowcast.v1.NarrowcastService/PlanarLinearStream", MakeLinearHandler,
     RpcKind::kBidiStream},
    {"/narrowcast.v1.NarrowcastService/Mlp", MakeMlpHandler},
    {"/narrowcast.v1.NarrowcastService/MlpStream", MakeMlpHandler, RpcKind::kBidiStream},
    {"/narrowcast.v1.NarrowcastService/Cast", MakeCastHandler},
    {"/narrowcast.v1.NarrowcastService/LoadBank", MakeLoadBankHandler, RpcKind::kClientStream},
    {"/narrowcast.v1.NarrowcastService/GetBank", MakeGetBankHandler},
    {"/narrowcast.v1.NarrowcastService/ListBanks", MakeListBanksHandler},
    {"/narrowcast.v1.NarrowcastService/DropBank", MakeDropBankHandler},
    {"/narrowcast.v1.NarrowcastService/LoadHessian", MakeLoadHessianHandler,
     RpcKind::kClientStream},
    {"/narrowcast.v1.NarrowcastService/GetHessian", MakeGetHessianHandler},
    {"/narrowcast.v1.NarrowcastService/DropHessian", MakeDropHessianHandler},
    {"/narrowcast.v1.NarrowcastService/CreateSocketTicket", MakeSocketTicketHandler,
     RpcKind::kUnary, /*uses_info_budget=*/true},
    {"/narrowcast.v1.NarrowcastService/GetInfo", MakeGetInfoHandler, RpcKind::kUnary,
     /*uses_info_budget=*/true},
    {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", MakeReflectionHandler,
     RpcKind::kBidiStream},
    {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", MakeReflectionHandler,
     RpcKind::kBidiStream},
};

// Reads and writes the messages of one gRPC call. It deletes itself once the call has finished.
class CallReactor final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>,
                          private CallRunner {
 public:
  CallReactor(const RpcDefinition& rpc, const Method& method,
              grpc::CallbackServerContext& call_context, const ServiceContext& context)
      : CallRunner(context, GetCaller(call_context, context.authenticator.needs_token()),
                   {.uses_info_budget = rpc.uses_info_budget}),
        kind_(rpc.kind),
        method_(method),
        call_context_(call_context),
        stall_timer_(context.watchdog, [this, &context](bool is_idle) {
          if (!is_idle) context.metrics.CountStall();
          call_context_.TryCancel();
        }) {}

  void AdmitCall() {
    BeginCall(method_);
    if (const absl::Status status = AuthorizeAndReserve(); !status.ok()) Fail(status);
  }

 private:
  bool is_bidi_stream() const { return kind_ == RpcKind::kBidiStream; }

  absl::Status AuthorizeAndReserve() {
    NC_RETURN_IF_ERROR(context().peer_authorizer.Authorize(call_context_));
    NC_RETURN_IF_ERROR(Authenticate());
    if (!is_bidi_stream()) return RequestAdmission([this] { ReadRequest(); });
    NC_RETURN_IF_ERROR(OpenStream());
    DiscardCall();
    ReadRequest();
    return absl::OkStatus();
  }

  void ReadRequest() {
    stall_timer_.Start(/*is_idle=*/is_bidi_stream());
    StartRead(&request_buffer_);
  }

  void OnReadDone(bool ok) override {
    stall_timer_.Stop();
    if (!ok && is_bidi_stream()) return Finish(grpc::Status::OK);
    if (!ok && kind_ == RpcKind::kClientStream) return ProcessInput({});
    if (!ok) return Fail(absl::InvalidArgumentError("the call ended with no request"));
    if (is_bidi_stream()) BeginCall(method_);
    const auto parse = [this](google::protobuf::Message& request) { return ParseRequest(request); };
    ProcessInput({.bytes = static_cast<int64_t>(request_buffer_.Length()),
                  .is_partial = kind_ == RpcKind::kClientStream,
                  .parse = parse});
  }

  absl::Status ParseRequest(google::protobuf::Message& request) {
    if (request_buffer_.Length() > kMaxFieldBytes) {
      grpc::ProtoBufferReader reader(&request_buffer_);
      NC_RETURN_IF_ERROR(CheckFieldBytes(reader, *request.GetDescriptor()));
    }
    return Serializer::Deserialize(&request_buffer_, &request).ok() ? absl::OkStatus()
                                                                    : MakeMalformedRequestError();
  }

  // Only a bidirectional stream writes without finishing the call.
  void OnWriteDone(bool ok) override {
    if (!ok) return Fail(absl::CancelledError());
    response_buffer_.Clear();
    EndCall();
    ReadRequest();
  }

  void OnCancel() override { Cancel(); }

  void OnDone() override {
    if (is_cancelled()) {
      SetStatusCode(IsPastDeadline() ? absl::StatusCode::kDeadlineExceeded
                                     : absl::StatusCode::kCancelled);
    }
    response_buffer_.Clear();
    EndCall();
    delete this;
  }

  bool IsPastDeadline() const override {
    return std::chrono::system_clock::now() > call_context_.deadline();
  }

  void OnReadyForInput() override { ReadRequest(); }

  absl::StatusOr<int64_t> SerializeResponse(
      const google::protobuf::MessageLite& response) override {
    bool owns_buffer = false;
    const grpc::Status result = Serializer::Serialize(response, &response_buffer_, &owns_buffer);
    if (!result.ok()) return absl::InternalError(result.error_message());
    return static_cast<int64_t>(response_buffer_.Length());
  }

  void OnResponse() override {
    stall_timer_.Start();
    if (is_bidi_stream()) return StartWrite(&response_buffer_);
    StartWriteAndFinish(&response_buffer_, grpc::WriteOptions(), grpc::Status::OK);
  }

  void OnError(const absl::Status& status) override {
    request_buffer_.Clear();
    for (const auto& [key, value] : wire::MakeTrailers(status)) {
      call_context_.AddTrailingMetadata(key, value);
    }
    Finish({static_cast<grpc::StatusCode>(status.code()), std::string(status.message())});
  }

  const RpcKind kind_;
  const Method& method_;
  grpc::CallbackServerContext& call_context_;
  Watchdog::Timer stall_timer_;
  grpc::ByteBuffer request_buffer_;
  grpc::ByteBuffer response_buffer_;
};

// gRPC reads an entire unary request before it runs the handler. This class replaces the generated
// service and registers every method as a stream. The wire protocol is the same, but a call is
// admitted before its request is read.
class StreamingService final : public grpc::Service {
 public:
  explicit StreamingService(const ServiceContext& context) {
    using grpc::internal::RpcMethod;
    using CallHandler = grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>;
    int method_index = 0;
    for (const RpcDefinition& rpc : kRpcs) {
      const std::string_view path = rpc.path;
      const std::string_view name = path.substr(path.rfind('/') + 1);
      const Method& method =
          methods_.emplace_back(name, rpc.make_handler, context.metrics.AddMethod(name));
      const auto start_call = [&](grpc::CallbackServerContext* call_context) {
        auto* call = new CallReactor(rpc, method, *call_context, context);
        call->AdmitCall();
        return call;
      };
      AddMethod(new grpc::internal::RpcServiceMethod(rpc.path, RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodRawCallback(method_index++, new CallHandler(start_call));
    }
  }

 private:
  std::deque<Method> methods_;  // Appending does not invalidate references.
};

}  // namespace

std::unique_ptr<grpc::Service> MakeService(const ServiceContext& context) {
  return std::make_unique<StreamingService>(context);
}

}  // namespace narrowcast::server
