// Typed gRPC calls that bypass the SDK.
#pragma once

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/v1/narrowcast.grpc.pb.h"
#include "narrowcast/wire/messages.h"
#include "tests/server/test_server.h"

namespace narrowcast {

inline absl::Cord MakeCord(ByteView bytes) {
  return absl::Cord(std::string(bytes.begin(), bytes.end()));
}

inline v1::Tensor MakeTensorMessage(const Tensor& tensor) {
  v1::Tensor message;
  wire::WriteSpec(tensor.dtype, tensor.shape, &message);
  message.set_data(MakeCord(tensor.data));
  return message;
}

inline v1::LoadBankRequest MakeUploadRequest(const Quantized& weights) {
  v1::LoadBankRequest request;
  v1::QuantizedTensor& message = *request.mutable_weights();
  message.set_format(weights.format);
  message.mutable_shape()->Assign(weights.shape.begin(), weights.shape.end());
  message.set_data(MakeCord(weights.data));
  message.set_scales(MakeCord(weights.scales));
  message.set_global_scale(MakeCord(weights.global_scale));
  return request;
}

class StubClient {
 public:
  using Stub = v1::NarrowcastService::Stub;

  explicit StubClient(const TestServer& server, std::map<std::string, std::string> headers = {})
      : stub_(v1::NarrowcastService::NewStub(
            grpc::CreateChannel(server.address(), grpc::InsecureChannelCredentials()))),
        headers_(std::move(headers)) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request = {}) const {
    Response response;
    return MakeResult((*stub_.*method)(MakeContext().get(), request, &response), response);
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Upload(
      std::unique_ptr<grpc::ClientWriter<Request>> (Stub::*method)(grpc::ClientContext*, Response*),
      const std::vector<Request>& parts) const {
    Response response;
    const auto context = MakeContext();
    const auto writer = (*stub_.*method)(context.get(), &response);
    for (const Request& part : parts) writer->Write(part);
    writer->WritesDone();
    return MakeResult(writer->Finish(), response);
  }

 private:
  std::unique_ptr<grpc::ClientContext> MakeContext() const {
    auto context = std::make_unique<grpc::ClientContext>();
    context->set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(60));
    for (const auto& [key, value] : headers_) context->AddMetadata(key, value);
    return context;
  }

  template <typename Response>
  static absl::StatusOr<Response> MakeResult(const grpc::Status& status, const Response& response) {
    if (status.ok()) return response;
    return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  }

  const std::unique_ptr<Stub> stub_;
  const std::map<std::string, std::string> headers_;
};

using Stub = StubClient::Stub;

}  // namespace narrowcast
