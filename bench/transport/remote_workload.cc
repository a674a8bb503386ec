#include "bench/transport/remote_workload.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "narrowcast/bench/workload.h"
#include "narrowcast/client.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::bench {
namespace {

struct Buffer {
  std::shared_ptr<void> owner;
  ByteSpan bytes;
};

QuantizedBuffers GetPlaneBuffers(const Buffer& buffer, const Layout& layout) {
  return {buffer.bytes.first(layout.code_bytes()),
          buffer.bytes.subspan(layout.code_bytes(), layout.scale_bytes()),
          buffer.bytes.last(layout.global_scale_bytes())};
}

class RemoteWorkloadBuilder {
 public:
  RemoteWorkloadBuilder(Client client, const Spec& spec, TransferPath path)
      : client_(std::move(client)), spec_(spec), path_(path) {}

  absl::StatusOr<RemoteWorkload> Build(int caller_count) {
    NC_ASSIGN_OR_RETURN(const auto dense, TensorSpec::Create(spec_.dtype, spec_.shape, "the case"));
    result_.rows =
        spec_.call == Call::kLinear || spec_.call == Call::kMlp ? spec_.m : spec_.shape[0];
    for (int i = 0; i < caller_count; ++i) {
      NC_RETURN_IF_ERROR(spec_.call == Call::kCast     ? AddCast(dense)
                         : spec_.call == Call::kLinear ? AddLinear()
                         : spec_.call == Call::kMlp    ? AddMlp()
                                                       : AddCodec(dense));
      NC_RETURN_IF_ERROR(result_.callers.back()());
    }
    return std::move(result_);
  }

 private:
  absl::StatusOr<Buffer> Allocate(int64_t bytes) const {
    if (path_ == TransferPath::kRegion) {
      NC_ASSIGN_OR_RETURN(const SharedBuffer shared, client_.Allocate(spec_.offset + bytes));
      return Buffer{std::make_shared<SharedBuffer>(shared), shared.bytes().last(bytes)};
    }
    auto owner = std::make_shared<Bytes>(spec_.offset + bytes);
    return Buffer{owner, ByteSpan(*owner).last(bytes)};
  }

  absl::StatusOr<Buffer> MakeRandomBuffer(const TensorSpec& tensor) {
    // The period is prime, so rows differ from each other.
    std::vector<double> values(std::min<int64_t>(tensor.elements(), 65521));
    std::normal_distribution<double> normal(0, spec_.sigma);
    std::ranges::generate(values, [&] { return normal(engine_); });
    NC_ASSIGN_OR_RETURN(const Tensor pattern,
                        client_.Cast({Dtype::kF64, {std::ssize(values)}, AsBytes(values)},
                                     tensor.dtype(), {Overflow::kSaturate}));
    NC_ASSIGN_OR_RETURN(Buffer buffer, Allocate(tensor.bytes()));
    for (size_t offset = 0; offset < buffer.bytes.size(); offset += pattern.data.size()) {
      const ByteSpan chunk = buffer.bytes.subspan(offset, pattern.data.size());
      std::memcpy(chunk.data(), pattern.data.data(), chunk.size());
    }
    return buffer;
  }

  absl::Status AddCast(const TensorSpec& dense) {
    NC_ASSIGN_OR_RETURN(const Dtype target, ParseDtype(spec_.format));
    NC_ASSIGN_OR_RETURN(const CastPlan plan, PlanCast(dense, target, {Overflow::kNonfinite}));
    NC_ASSIGN_OR_RETURN(const Buffer input, MakeRandomBuffer(dense));
    NC_ASSIGN_OR_RETURN(const Buffer output, Allocate(plan.output.bytes()));
    result_.bytes = dense.bytes() + plan.output.bytes();
    result_.callers.emplace_back([=, client = client_, spec = spec_] {
      return client.CastInto({spec.dtype, spec.shape, input.bytes}, target, output.bytes,
                             {Overflow::kNonfinite});
    });
    return absl::OkStatus();
  }

  absl::Status AddCodec(const TensorSpec& dense) {
    NC_ASSIGN_OR_RETURN(const QuantizePlan plan, PlanQuantize(dense, spec_.format, spec_.settings));
    NC_ASSIGN_OR_RETURN(const Buffer values, MakeRandomBuffer(dense));
    NC_ASSIGN_OR_RETURN(const Buffer packed, Allocate(plan.layout.bytes()));
    result_.bytes = dense.bytes() + plan.layout.bytes();
    result_.callers.emplace_back([=, client = client_, spec = spec_, options = options_] {
      return client.QuantizeInto({spec.dtype, spec.shape, values.bytes}, spec.format,
                                 GetPlaneBuffers(packed, plan.layout), options);
    });
    if (spec_.call == Call::kQuantize) return absl::OkStatus();

    NC_RETURN_IF_ERROR(result_.callers.back()());
    result_.callers.back() = [=, client = client_, spec = spec_] {
      const auto [codes, scales, global_scale] = GetPlaneBuffers(packed, plan.layout);
      return client.DequantizeInto(
          {spec.format, spec.shape, spec.settings.block, codes, scales, global_scale}, values.bytes,
          {spec.dtype});
    };
    return absl::OkStatus();
  }

  // Returns a stack if the case has experts.
  absl::StatusOr<RemoteBank> LoadRandomBank(Shape shape) {
    if (spec_.experts > 0) shape.insert(shape.begin(), spec_.experts);
    NC_ASSIGN_OR_RETURN(const auto dense, TensorSpec::Create(spec_.dtype, shape, "the case"));
    NC_ASSIGN_OR_RETURN(const Buffer values, MakeRandomBuffer(dense));
    const TensorView view{spec_.dtype, shape, values.bytes};
    NC_ASSIGN_OR_RETURN(Quantized weights, client_.Quantize(view, spec_.format, options_));
    return client_.Load(std::move(weights));
  }

  absl::Status AddMlp() {
    const int64_t width = spec_.shape[0];
    if (!mlp_.down) {
      NC_ASSIGN_OR_RETURN(mlp_.gate_up, LoadRandomBank({2 * spec_.shape[1], width}));
      NC_ASSIGN_OR_RETURN(mlp_.down, LoadRandomBank(spec_.shape));
    }
    NC_ASSIGN_OR_RETURN(const auto activations,
                        TensorSpec::Create(spec_.dtype, {spec_.m, width}, "activations"));
    NC_ASSIGN_OR_RETURN(const Buffer input, MakeRandomBuffer(activations));
    NC_ASSIGN_OR_RETURN(const Buffer output, Allocate(activations.bytes()));
    result_.bytes = 2 * activations.bytes();
    result_.callers.emplace_back([=, client = client_, spec = spec_, mlp = mlp_,
                                  routings = MakeRoutings(spec_),
                                  index = result_.callers.size()]() mutable {
      MlpOptions options;
      const ByteView routing = AsBytes(routings[index++ % routings.size()]);
      if (spec.experts > 0) options.experts = {Dtype::kI32, {spec.m, spec.top_k}, routing};
      return client.MlpInto({spec.dtype, activations.shape(), input.bytes}, mlp, output.bytes,
                            options);
    });
    return absl::OkStatus();
  }

  absl::Status AddLinear() {
    if (!bank_) {
      NC_ASSIGN_OR_RETURN(bank_, LoadRandomBank(spec_.shape));
    }
    const RemoteBank bank = *bank_;
    const Shape shape = {spec_.m, spec_.shape[1]};
    NC_ASSIGN_OR_RETURN(const auto activations,
                        TensorSpec::Create(spec_.dtype, shape, "activations"));
    NC_ASSIGN_OR_RETURN(const LinearPlan plan, PlanLinear(activations, bank.layout()));
    NC_ASSIGN_OR_RETURN(const Buffer input, MakeRandomBuffer(activations));
    NC_ASSIGN_OR_RETURN(const Buffer output, Allocate(plan.output.bytes()));
    result_.bytes = activations.bytes() + plan.output.bytes();
    result_.callers.emplace_back(
        [=, client = client_, dtype = spec_.dtype, expected = Bytes()]() mutable -> absl::Status {
          std::ranges::fill(output.bytes, 0);
          NC_RETURN_IF_ERROR(client.LinearInto({dtype, shape, input.bytes}, bank, output.bytes));
          if (expected.empty()) expected.assign(output.bytes.begin(), output.bytes.end());
          if (std::ranges::equal(expected, output.bytes)) return absl::OkStatus();
          return absl::DataLossError("Linear output under load differs from the unloaded output");
        });
    return absl::OkStatus();
  }

  Client client_;
  Spec spec_;
  TransferPath path_;
  QuantizeOptions options_{spec_.settings.block, spec_.settings.rule};
  std::mt19937_64 engine_{1};
  std::optional<RemoteBank> bank_;
  RemoteMlp mlp_;
  RemoteWorkload result_;
};

}  // namespace

absl::StatusOr<TransferPath> ParseTransferPath(std::string_view name) {
  if (name == "auto") return TransferPath::kAuto;
  if (name == "bytes") return TransferPath::kBytes;
  if (name == "region") return TransferPath::kRegion;
  return absl::InvalidArgumentError(
      absl::StrCat("path must be auto, bytes or region; got ", Quote(name)));
}

absl::StatusOr<RemoteWorkload> MakeRemoteWorkload(const std::string& address, const Spec& spec,
                                                  TransferPath path, int caller_count,
                                                  const Credentials& credentials) {
  NC_ASSIGN_OR_RETURN(Client client,
                      Client::Connect(address, {.shared_memory = path != TransferPath::kBytes,
                                                .credentials = credentials}));
  return RemoteWorkloadBuilder(std::move(client), spec, path).Build(caller_count);
}

}  // namespace narrowcast::bench
