#include "narrowcast/client.h"

#include <functional>
#include <system_error>
#include <utility>

#include "client/cpp/transport/connection.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

// The thread gets a copy of the call, because a failure to start it would destroy a moved one.
auto RunAsync(auto method, auto... arguments) {
  const auto call = std::bind_front(method, std::move(arguments)...);
  try {
    return std::async(std::launch::async, call);
  } catch (const std::system_error&) {
    std::promise<decltype(call())> result;
    result.set_value(call());
    return result.get_future();
  }
}

}  // namespace

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  NC_ASSIGN_OR_RETURN(auto connection, client::Connection::Open(address, options));
  return Client(std::move(connection));
}

const ServerInfo& Client::info() const { return connection_->info; }

Traffic Client::traffic() const {
  const client::TransferStats& stats = connection_->pipeline.transfer_stats();
  return {stats.message_bytes, stats.staged_bytes, stats.in_place_bytes, stats.streamed_calls,
          stats.socket_calls};
}

absl::StatusOr<SharedBuffer> Client::Allocate(int64_t bytes) const {
  NC_ASSIGN_OR_RETURN(auto region, connection_->regions.AllocateBuffer(bytes));
  return SharedBuffer(std::move(region));
}

ByteSpan SharedBuffer::bytes() const { return region_->bytes(); }

std::future<absl::StatusOr<Quantized>> Client::QuantizeAsync(TensorView input, std::string format,
                                                             QuantizeOptions options) const {
  return RunAsync(&Client::Quantize, *this, std::move(input), std::move(format),
                  std::move(options));
}

std::future<absl::StatusOr<Tensor>> Client::DequantizeAsync(QuantizedView input,
                                                            DequantizeOptions options) const {
  return RunAsync(&Client::Dequantize, *this, std::move(input), options);
}

std::future<absl::StatusOr<Tensor>> Client::CastAsync(TensorView input, Dtype dtype,
                                                      CastOptions options) const {
  return RunAsync(&Client::Cast, *this, std::move(input), dtype, options);
}

std::future<absl::StatusOr<Tensor>> Client::LinearAsync(TensorView activations, Weights weights,
                                                        LinearOptions options) const {
  return RunAsync(&Client::Linear, *this, std::move(activations), std::move(weights),
                  std::move(options));
}

std::future<absl::StatusOr<Tensor>> Client::MlpAsync(TensorView activations, RemoteMlp weights,
                                                     MlpOptions options) const {
  return RunAsync(&Client::Mlp, *this, std::move(activations), std::move(weights),
                  std::move(options));
}

}  // namespace narrowcast
