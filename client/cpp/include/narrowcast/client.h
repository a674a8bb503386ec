// The C++ SDK.
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "narrowcast/credentials.h"
#include "narrowcast/layout.h"
#include "narrowcast/resident.h"
#include "narrowcast/values.h"

namespace narrowcast {
namespace client {
struct Connection;
class Region;
}  // namespace client

struct ClientOptions {
  // The default timeout of a call, including all its chunks, retries and uploads.
  absl::Duration timeout = absl::Minutes(10);
  // How long the server may be unreachable before a call fails with UNAVAILABLE. A call that waits
  // three times as long (1 to 10 s) probes the server, which is unreachable if it does not respond
  // within the same time again.
  absl::Duration connect_timeout = absl::Seconds(3);
  // The chunk size: the payload bytes of a request plus its response. 0 uses the server's value.
  int64_t piece_bytes = 0;
  // The maximum number of chunks that one call has in flight.
  int pieces_in_flight = 4;
  // Transfers the tensors of a call through shared memory if the server is on this host and their
  // total size is at least `min_shared_bytes`. Smaller calls then use call sockets instead of gRPC.
  bool shared_memory = true;
  int64_t min_shared_bytes = 256 << 10;
  // Sends small calls on call sockets, or small Linear and Mlp calls on long-lived streams.
  bool open_streams = true;
  Credentials credentials;
};

using Timeout = std::optional<absl::Duration>;

struct QuantizeOptions {
  std::optional<Block> block;
  std::optional<Rule> rule;              // The format must support it.
  std::optional<float> target;           // For HiFloat8.
  bool scales_only = false;              // The result has no codes.
  std::optional<ByteView> scales;        // If set, used instead of computed scales.
  std::optional<ByteView> global_scale;  // If set, used instead of a computed one.
  // Either selects Rule::kCalibrated. The diagonal is f32 `[cols]`.
  std::optional<RemoteHessian> hessian;
  std::optional<TensorView> hessian_diagonal;
  Timeout timeout;
};

struct HessianOptions {
  // The fraction of the diagonal's mean that is added to the diagonal. Defaults to 0.01.
  std::optional<float> damping;
  Timeout timeout;
};

struct DequantizeOptions {
  Dtype dtype = Dtype::kF32;
  Timeout timeout;
};

struct CastOptions {
  Overflow overflow = Overflow::kDefault;
  bool bitcast = false;  // Reinterprets the bytes without conversion.
  Timeout timeout;
};

struct LinearOptions {
  std::optional<Dtype> dtype;         // Defaults to the dtype of the activations.
  std::optional<TensorView> bias;     // `[out]`, or `[experts, out]` for a stack.
  std::optional<TensorView> experts;  // For a stack: i32 or i64, `[rows, k]` or `[..., k]`.
  Timeout timeout;
};

// `[out]`, or `[experts, out]` for a stack, where `out` is the row count of its projection.
using MlpBias = std::variant<TensorView, RemoteBias>;

// The weights of a feed-forward block: `down`, with `gate_up`, with `gate` and `up`, or with `up`
// alone. All are matrices, or all are stacks of experts.
struct RemoteMlp {
  std::optional<RemoteBank> gate_up;  // The gate's rows, and then those of up.
  std::optional<RemoteBank> gate;
  std::optional<RemoteBank> up;
  std::optional<RemoteBank> down;
  bool interleaved = false;  // Whether the gate has the even rows of `gate_up` instead.
  std::optional<MlpBias> gate_up_bias;
  std::optional<MlpBias> gate_bias;
  std::optional<MlpBias> up_bias;
  std::optional<MlpBias> down_bias;
};

struct MlpOptions {
  // For stacks: i32 or i64, `[rows, k]` or `[..., k]`. The index -1 is skipped.
  std::optional<TensorView> experts;
  std::optional<TensorView> routing_weights;  // It has the shape of `experts`. Each defaults to 1.
  std::string activation = "silu";            // Or "gelu", "gelu_tanh" or "relu2".
  // The parameters of "silu"; see Activation in activation.h.
  std::optional<float> alpha;
  std::optional<float> up_offset;
  std::optional<float> limit;
  std::optional<Dtype> dtype;  // Defaults to the dtype of the activations.
  Timeout timeout;
};

// A checkpoint that the server serves by name.
struct ServedCheckpoint {
  std::string prefix;  // It precedes the name of each tensor.
  int64_t tensor_count;
  bool changed;  // Whether one of its files has changed since it was opened.
};

struct ServerInfo {
  std::string version;
  std::string device;  // "cpu" or "cuda".
  std::string device_name;
  int64_t max_message_bytes;
  int64_t piece_bytes;
  int64_t work_memory_bytes;
  int64_t bank_memory_bytes;
  int64_t max_waiting_calls;
  int64_t max_elements;
  int64_t max_banks;
  int64_t max_streams;
  int64_t max_connections;
  std::vector<std::string> formats;
  std::vector<std::string> dtypes;
  int64_t max_upload_streams;
  int64_t reload_count;  // The number of times that the server has reloaded its checkpoints.
  std::vector<ServedCheckpoint> checkpoints;
};

struct BankInfo {
  std::string id;
  Layout layout;
  int64_t resident_bytes;
  std::string name;  // Set only by ListNamedBanks.
};

// Zeroed memory from Client::Allocate. Copies are cheap and share the memory, which is freed with
// the last copy. A forked child shares it too.
//
// If a call fails while the server may be writing to the buffer, it waits up to one more second for
// the server to finish. After that timeout, later calls reject the buffer with FAILED_PRECONDITION.
class SharedBuffer {
 public:
  ByteSpan bytes() const;

 private:
  friend class Client;
  explicit SharedBuffer(std::shared_ptr<client::Region> region) : region_(std::move(region)) {}

  std::shared_ptr<client::Region> region_;
};

// Cumulative counters for each transfer path, including requests and responses.
struct Traffic {
  int64_t message_bytes = 0;   // Inline in messages.
  int64_t staged_bytes = 0;    // Copied through shared memory.
  int64_t in_place_bytes = 0;  // Read or written by the server directly in a SharedBuffer.
  int64_t streamed_calls = 0;  // Linear and Mlp calls completed on a stream or a call socket.
  int64_t socket_calls = 0;    // Calls of any kind completed on a call socket.
};

// A resident bank, or weights for one call.
using Weights = std::variant<RemoteBank, QuantizedView>;

// A connection to a server. It is thread-safe; copies are cheap and share the connection.
//
// Tensors of any size are split into chunks and sent without a copy. Results and errors do not
// depend on the chunking. A call retries while the server is busy or unreachable, and fails with:
//   INVALID_ARGUMENT    for invalid input; FaultIndex (fault.h) returns the element's index;
//   NOT_FOUND           for a bank that is not resident and whose weights the client lacks;
//   FAILED_PRECONDITION for a named bank that is not resident and has changed since GetBank;
//   RESOURCE_EXHAUSTED  for a server limit that a retry would also exceed;
//   UNAUTHENTICATED     for a token that is invalid or missing;
//   UNAVAILABLE         when the server has been unreachable, or TLS has failed, for
//                       `connect_timeout`;
//   DEADLINE_EXCEEDED   after `timeout`.
// Once a call has returned, with any status, the SDK no longer accesses the caller's memory. See
// SharedBuffer for writes by the server.
class Client {
 public:
  // `address` is "host:port" or "unix:PATH". It succeeds once the server has responded.
  static absl::StatusOr<Client> Connect(std::string_view address,
                                        const ClientOptions& options = {});

  // Returns the information that the server reported to Connect.
  const ServerInfo& info() const;

  Traffic traffic() const;

  // Allocates memory that a server on this host accesses in place, so this client's calls do not
  // copy inputs and outputs in it. Allocate few buffers and reuse them. If the server is remote or
  // has reached its limit for regions, the buffer behaves as ordinary memory.
  absl::StatusOr<SharedBuffer> Allocate(int64_t bytes) const;

  absl::StatusOr<Quantized> Quantize(const TensorView& input, std::string_view format,
                                     const QuantizeOptions& options = {}) const;
  absl::StatusOr<Tensor> Dequantize(const QuantizedView& input,
                                    const DequantizeOptions& options = {}) const;
  absl::StatusOr<Tensor> Cast(const TensorView& input, Dtype dtype,
                              const CastOptions& options = {}) const;
  // Weights for one call that do not fit in one chunk are loaded as a bank.
  absl::StatusOr<Tensor> Linear(const TensorView& activations, const Weights& weights,
                                const LinearOptions& options = {}) const;
  // Computes a feed-forward block, dense or mixture-of-experts; mlp_plan.h has the formula. The
  // call reaches one replica, and uploads there any bank that the replica lacks.
  absl::StatusOr<Tensor> Mlp(const TensorView& activations, const RemoteMlp& weights,
                             const MlpOptions& options = {}) const;

  // These variants write to buffers that must have exactly the result's size and overlap no input.
  // After a failure, the contents of the buffers are unspecified.
  absl::Status QuantizeInto(const TensorView& input, std::string_view format,
                            const QuantizedBuffers& output,
                            const QuantizeOptions& options = {}) const;
  absl::Status DequantizeInto(const QuantizedView& input, ByteSpan output,
                              const DequantizeOptions& options = {}) const;
  absl::Status CastInto(const TensorView& input, Dtype dtype, ByteSpan output,
                        const CastOptions& options = {}) const;
  absl::Status LinearInto(const TensorView& activations, const Weights& weights, ByteSpan output,
                          const LinearOptions& options = {}) const;
  absl::Status MlpInto(const TensorView& activations, const RemoteMlp& weights, ByteSpan output,
                       const MlpOptions& options = {}) const;

  // These variants run on a new thread. The memory that the arguments refer to must remain valid
  // and unmodified until the future is ready. The future's destructor waits for the call. If no
  // thread can be started, the call runs on the calling thread and returns a ready future.
  std::future<absl::StatusOr<Quantized>> QuantizeAsync(TensorView input, std::string format,
                                                       QuantizeOptions options = {}) const;
  std::future<absl::StatusOr<Tensor>> DequantizeAsync(QuantizedView input,
                                                      DequantizeOptions options = {}) const;
  std::future<absl::StatusOr<Tensor>> CastAsync(TensorView input, Dtype dtype,
                                                CastOptions options = {}) const;
  std::future<absl::StatusOr<Tensor>> LinearAsync(TensorView activations, Weights weights,
                                                  LinearOptions options = {}) const;
  std::future<absl::StatusOr<Tensor>> MlpAsync(TensorView activations, RemoteMlp weights,
                                               MlpOptions options = {}) const;

  // Uploads the weights unless they are resident. The RemoteBank owns them, so that a call can
  // upload them again after an eviction or a server restart. Banks with the same non-empty
  // `affinity` share streams and, behind a proxy, a replica.
  absl::StatusOr<RemoteBank> Load(Quantized weights, Timeout timeout = {},
                                  std::string_view affinity = "") const;
  absl::StatusOr<RemoteBias> LoadBias(Tensor bias, Timeout timeout = {},
                                      std::string_view affinity = "") const;

  // Returns a tensor of the server's --weights, which the server loads now and reloads on demand.
  // The result is pinned to the tensor's current id, so a call never uses other weights.
  // If `name` is 64 hex digits, returns the resident bank with that id, which cannot be reloaded.
  absl::StatusOr<RemoteBank> GetBank(std::string_view name, Timeout timeout = {},
                                     std::string_view affinity = "") const;
  absl::StatusOr<RemoteBias> GetBias(std::string_view name, Timeout timeout = {},
                                     std::string_view affinity = "") const;

  // Lists the tensors of the server's --weights, resident or not. Entries have a name but no id.
  absl::StatusOr<std::vector<BankInfo>> ListNamedBanks(Timeout timeout = {}) const;

  // ListBanks and DropBank apply only to the replica that receives the request.
  absl::StatusOr<std::vector<BankInfo>> ListBanks(Timeout timeout = {}) const;
  absl::Status DropBank(std::string_view id, Timeout timeout = {},
                        std::string_view affinity = "") const;

  // Uploads and factors a Hessian for Quantize calls to `format`. `matrix` is f32 `[cols, cols]`:
  // the sum of x x^T over a layer's inputs x. The result owns it, as a RemoteBank owns its weights.
  absl::StatusOr<RemoteHessian> LoadHessian(Tensor matrix, std::string_view format,
                                            const HessianOptions& options = {}) const;
  absl::Status DropHessian(const RemoteHessian& hessian, Timeout timeout = {}) const;

 private:
  explicit Client(std::shared_ptr<client::Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<client::Connection> connection_;
};

// Queries gRPC's health service once. Returns UNAVAILABLE with the cause, unless it is SERVING.
// The cause of NOT_SERVING is that text. Returns NOT_FOUND if the server does not know `service`.
absl::Status CheckHealth(std::string_view address, const std::optional<Tls>& tls,
                         absl::Duration timeout, std::string_view service = "");

}  // namespace narrowcast
