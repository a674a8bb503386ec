// Codec outputs are identical on every device, so they are compared by checksum. PlanarLinear's
// output is device-dependent, so it is checked against its error bound and for batch invariance.
#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <string_view>
#include <vector>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "narrowcast/codec/dispatch.h"
#include "narrowcast/codec/element.h"
#include "narrowcast/device.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

using Bytes = std::vector<uint8_t>;

// Indexed as kFormats is. For a new format, pass the backend suite first, and then copy the
// checksum from the self-test's error message.
constexpr std::array<uint32_t, kFormats.size()> kFormatChecksums = {
    0x80E91A08, 0x2E5805F9, 0xB0C807CF, 0x42DD1886, 0x348EDDBC, 0xF875977F, 0xF91C768E};
constexpr uint32_t kCastChecksum = 0x96268F2D;

constexpr int64_t kRows = 24;
constexpr int64_t kCols = 160;
// This block shape matches no kernel's tile size, so it exercises the general code paths.
constexpr Block kUnalignedBlock = {5, 24};

// Returns values of both signs over twelve binades. Row kRows - 1 holds f32 subnormals.
Bytes MakeSampleData(Dtype dtype, int64_t rows) {
  std::mt19937 random;  // The C++ standard specifies its output sequence.
  Bytes bytes(rows * kCols * GetDtypeInfo(dtype).bytes);
  codec::VisitDense(dtype, [&](auto tag) {
    for (int64_t i = 0; i < rows * kCols; ++i) {
      const uint32_t exponent = i / kCols == kRows - 1 ? 0 : 119 + random() % 12;
      const float value = codec::FromBits((random() & 0x807FFFFF) | exponent << 23);
      codec::StoreAt<codec::Raw<tag()>>(bytes.data(), i, codec::EncodeClamped<tag()>(value));
    }
  });
  return bytes;
}

struct QuantizedBuffers {
  Layout layout;
  Bytes codes = Bytes(layout.code_bytes());
  Bytes scales = Bytes(layout.scale_bytes());
  Bytes global_scales = Bytes(layout.global_scale_bytes());

  MutablePlanes planes() { return {codes.data(), scales.data(), global_scales.data()}; }
};

class SelfTest {
 public:
  explicit SelfTest(Backend& backend) : backend_(backend) {}

  absl::Status TestFormat(const Format& format, uint32_t checksum) {
    std::vector<Block> blocks;
    blocks.push_back(format.block);
    if (!format.fixed_block) blocks.push_back(kUnalignedBlock);
    for (const Block block : blocks) {
      for (const Dtype dtype : kDenseDtypes) {
        NC_ASSIGN_OR_RETURN(QuantizedBuffers weights, Quantize(format, {block}, dtype));
        NC_ASSIGN_OR_RETURN(const Bytes values, Dequantize(weights, dtype));
        if (dtype == Dtype::kF32) NC_RETURN_IF_ERROR(TestLinear(weights, values));
        if (format.supports_rule(Rule::kSearch)) {
          NC_RETURN_IF_ERROR(Quantize(format, {block, Rule::kSearch}, dtype).status());
        }
      }
    }
    return VerifyChecksum(format.name, checksum);
  }

  absl::Status TestCast() {
    for (const Dtype dtype : codec::kAllDtypes) {
      NC_ASSIGN_OR_RETURN(const Bytes converted,
                          Cast(MakeSampleData(Dtype::kF32, 1), Dtype::kF32, dtype));
      NC_RETURN_IF_ERROR(Cast(converted, dtype, Dtype::kF16).status());
    }
    if (!absl::IsInvalidArgument(Cast(Bytes(4, 0xFF), Dtype::kF32, Dtype::kI8).status())) {
      return absl::InternalError("Cast from f32 to i8 did not reject a NaN");
    }
    return VerifyChecksum("Cast", kCastChecksum);
  }

  // The down projection is the identity, so each output is the activation of two linear outputs.
  absl::Status TestMlp() {
    constexpr int64_t kHiddenCols = kRows / 2;
    const Format& format = kFormats.front();
    NC_ASSIGN_OR_RETURN(QuantizedBuffers gate_up, Quantize(format, {}, Dtype::kF32));
    NC_ASSIGN_OR_RETURN(const Layout layout,
                        Layout::Create(format.name, {kHiddenCols, kHiddenCols}));
    QuantizedBuffers identity{layout};
    identity.scales.front() = 127;
    for (int64_t i = 0; i < kHiddenCols; ++i) {
      identity.codes[i * (kHiddenCols + 1)] = codec::EncodeClamped<Dtype::kE4m3>(1.0F);
    }
    NC_ASSIGN_OR_RETURN(const auto up, backend_.Load(gate_up.layout, gate_up.planes()));
    NC_ASSIGN_OR_RETURN(const auto down, backend_.Load(layout, identity.planes()));

    const Bytes input = MakeSampleData(Dtype::kF32, 1);
    NC_ASSIGN_OR_RETURN(const auto spec, TensorSpec::Create(Dtype::kF32, {kCols}, "activations"));
    NC_ASSIGN_OR_RETURN(const LinearPlan linear_plan, PlanLinear(spec, gate_up.layout));
    NC_ASSIGN_OR_RETURN(const MlpPlan plan,
                        PlanMlp(spec, {.gate_up = &gate_up.layout, .down = &layout}));
    Bytes sums(linear_plan.output.bytes());
    Bytes output(plan.output.bytes());
    NC_RETURN_IF_ERROR(backend_.Linear(*up, {{&linear_plan, input.data(), nullptr, sums.data()}}));
    NC_RETURN_IF_ERROR(backend_.Mlp({.up = up.get(), .down = down.get()},
                                    {{&plan, input.data(), nullptr, {}, output.data()}}));
    for (int64_t i = 0; i < kHiddenCols; ++i) {
      const double gate = codec::LoadAt<float>(sums.data(), i);
      const double product = gate * codec::LoadAt<float>(sums.data(), kHiddenCols + i);
      const double error = codec::LoadAt<float>(output.data(), i) - product / (1 + std::exp(-gate));
      if (!(std::abs(error) <= 0x1p-18 * std::abs(product) + 0x1p-110)) {
        return absl::InternalError(absl::StrFormat("Mlp output %d is wrong by %g", i, error));
      }
    }
    return absl::OkStatus();
  }

 private:
  void UpdateChecksum(const Bytes& bytes) {
    checksum_ = absl::ExtendCrc32c(
        checksum_, std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  }

  absl::Status VerifyChecksum(std::string_view test_name, uint32_t expected) {
    const auto actual = static_cast<uint32_t>(std::exchange(checksum_, absl::crc32c_t{0}));
    if (actual == expected) return absl::OkStatus();
    return absl::InternalError(absl::StrFormat("%s output has checksum 0x%08X, expected 0x%08X",
                                               test_name, actual, expected));
  }

  // Quantizes twice: first choosing scales, and then with those scales as input.
  absl::StatusOr<QuantizedBuffers> Quantize(const Format& format, const QuantizeSettings& settings,
                                            Dtype dtype) {
    const Bytes input = MakeSampleData(dtype, kRows);
    NC_ASSIGN_OR_RETURN(const TensorSpec spec, TensorSpec::Create(dtype, {kRows, kCols}, "input"));
    NC_ASSIGN_OR_RETURN(QuantizePlan plan, PlanQuantize(spec, format.name, settings));
    QuantizedBuffers result{plan.layout};
    for (const bool has_input_scales : {false, true}) {
      plan.has_input_scales = has_input_scales;
      plan.has_input_global_scales = has_input_scales && format.has_global_scale();
      std::ranges::fill(result.codes, 0);
      NC_RETURN_IF_ERROR(backend_.Quantize(plan, input.data(), result.planes()));
      for (const Bytes* plane : {&result.codes, &result.scales, &result.global_scales}) {
        UpdateChecksum(*plane);
      }
    }
    return result;
  }

  absl::StatusOr<Bytes> Dequantize(QuantizedBuffers& input, Dtype dtype) {
    NC_ASSIGN_OR_RETURN(const DequantizePlan plan, PlanDequantize(input.layout, dtype));
    Bytes output(plan.output.bytes());
    NC_RETURN_IF_ERROR(backend_.Dequantize(plan, input.planes(), output.data()));
    UpdateChecksum(output);
    return output;
  }

  absl::StatusOr<Bytes> Cast(const Bytes& input, Dtype source, Dtype target) {
    const int64_t count = std::ssize(input) / GetDtypeInfo(source).bytes;
    NC_ASSIGN_OR_RETURN(const TensorSpec spec, TensorSpec::Create(source, {count}, "input"));
    NC_ASSIGN_OR_RETURN(const CastPlan plan, PlanCast(spec, target, {Overflow::kSaturate}));
    Bytes output(plan.output.bytes());
    NC_RETURN_IF_ERROR(backend_.Cast(plan, input.data(), output.data()));
    UpdateChecksum(output);
    return output;
  }

  // The batch sizes cover every GPU kernel. Each batch is a prefix of the next.
  absl::Status TestLinear(QuantizedBuffers& weights, const Bytes& values) {
    NC_ASSIGN_OR_RETURN(const auto bank, backend_.Load(weights.layout, weights.planes()));
    Bytes previous_output;
    for (const int64_t rows : {1, 4, 17}) {
      const Bytes activations = MakeSampleData(Dtype::kF32, rows);
      NC_ASSIGN_OR_RETURN(const TensorSpec spec,
                          TensorSpec::Create(Dtype::kF32, {rows, kCols}, "activations"));
      NC_ASSIGN_OR_RETURN(const LinearPlan plan, PlanLinear(spec, weights.layout));
      Bytes output(plan.output.bytes());
      NC_RETURN_IF_ERROR(
          backend_.Linear(*bank, {{&plan, activations.data(), nullptr, output.data()}}));
      if (!IsWithinErrorBound(activations, values, output) ||
          !std::equal(previous_output.begin(), previous_output.end(), output.begin())) {
        return absl::InternalError(absl::StrFormat("PlanarLinear is wrong for %s and %d rows",
                                                   weights.layout.format().name, rows));
      }
      previous_output = std::move(output);
    }
    return absl::OkStatus();
  }

  static bool IsWithinErrorBound(const Bytes& activations, const Bytes& weights,
                                 const Bytes& output) {
    const auto load_value = [](const Bytes& bytes, int64_t index) -> double {
      return codec::LoadAt<float>(bytes.data(), index);
    };
    for (int64_t i = 0; i < std::ssize(output) / 4; ++i) {
      double sum = 0;
      double magnitude = 0;
      for (int64_t k = 0; k < kCols; ++k) {
        const double term = load_value(activations, i / kRows * kCols + k) *
                            load_value(weights, i % kRows * kCols + k);
        sum += term;
        magnitude += std::abs(term);
      }
      // The last term allows for subnormal weights, which may be flushed to zero.
      const double bound = (kCols + 5) * 0x1p-23 * magnitude + 0x1p-110;
      if (!(std::abs(load_value(output, i) - sum) <= bound)) return false;
    }
    return true;
  }

  Backend& backend_;
  absl::crc32c_t checksum_{0};
};

}  // namespace

absl::Status RunSelfTest(Backend& backend) {
  SelfTest self_test(backend);
  absl::Status status = self_test.TestCast();
  for (size_t i = 0; status.ok() && i < kFormats.size(); ++i) {
    status = self_test.TestFormat(kFormats[i], kFormatChecksums[i]);
  }
  if (status.ok()) status = self_test.TestMlp();
  if (status.ok()) return status;
  return absl::InternalError(
      absl::StrFormat("%s failed its self-test: %s", backend.device().name, status.message()));
}

}  // namespace narrowcast
