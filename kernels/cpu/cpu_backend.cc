#include "narrowcast/cpu_backend.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/panel_bank.h"
#include "narrowcast/names.h"
#include "narrowcast/platform/cgroup_limits.h"

namespace narrowcast {
namespace {

constexpr int kMaxThreads = 1024;

class CpuBackend final : public Backend {
 public:
  CpuBackend(const cpu::KernelTable& table, int threads) : kernel_table_(table), pool_(threads) {}

  Device device() const override {
    return {"cpu", absl::StrFormat("%s, %d thread%s", kernel_table_.name, pool_.thread_count(),
                                   pool_.thread_count() == 1 ? "" : "s")};
  }

  absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                        const MutablePlanes& output) override {
    const cpu::DefaultFloatMode float_mode;
    return cpu::Quantize({kernel_table_, pool_}, plan, input, output);
  }

  absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                          uint8_t* output) override {
    const cpu::DefaultFloatMode float_mode;
    return cpu::Dequantize({kernel_table_, pool_}, plan, input, output);
  }

  absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) override {
    const cpu::DefaultFloatMode float_mode;
    return cpu::Cast({kernel_table_, pool_}, plan, input, output);
  }

  absl::Status ValidateWeights(const Layout& layout, const Planes& planes) override {
    const cpu::DefaultFloatMode float_mode;
    return cpu::ValidateWeights({kernel_table_, pool_}, layout, planes);
  }

  int64_t GetBankBytes(const Layout& layout) const override {
    return cpu::PanelBank::ComputeBytes(kernel_table_, layout);
  }

  absl::StatusOr<std::unique_ptr<Bank>> Load(const Layout& layout, const Planes& planes) override {
    const cpu::DefaultFloatMode float_mode;
    return cpu::PanelBank::Load({kernel_table_, pool_}, layout, planes);
  }

  absl::Status Linear(const Bank& bank, absl::Span<const LinearCall> calls) override {
    const cpu::DefaultFloatMode float_mode;
    return cpu::Linear({kernel_table_, pool_}, static_cast<const cpu::PanelBank&>(bank), calls);
  }

  absl::Status Mlp(const Projections<const Bank*>& banks,
                   absl::Span<const MlpCall> calls) override {
    const cpu::DefaultFloatMode float_mode;
    return cpu::Mlp({kernel_table_, pool_}, banks, calls);
  }

 private:
  const cpu::KernelTable kernel_table_;
  cpu::ThreadPool pool_;
};

}  // namespace

std::vector<std::string> ListCpuLevels() {
  std::vector<std::string> names;
  for (const auto& table : cpu::GetSupportedKernelTables()) names.emplace_back(table.name);
  return names;
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const CpuOptions& options) {
  if (options.threads < 0 || options.threads > kMaxThreads) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "threads must be from 1 to %d, or 0 for every CPU; got %d", kMaxThreads, options.threads));
  }
  for (const cpu::KernelTable& table : cpu::GetSupportedKernelTables()) {
    if (!options.level.empty() && options.level != table.name) continue;
    return std::make_unique<CpuBackend>(
        table, options.threads == 0 ? GetAvailableCpuCount() : options.threads);
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("the CPU level must be supported by this CPU (%s); got %s",
                      absl::StrJoin(ListCpuLevels(), ", "), Quote(options.level)));
}

}  // namespace narrowcast
