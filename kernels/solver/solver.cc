#include "narrowcast/solver.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <new>
#include <optional>
#include <utility>

#include "kernels/cpu/float_mode.h"
#include "kernels/solver/hessian.h"
#include "kernels/solver/sweep.h"
#include "narrowcast/platform/cgroup_limits.h"
#include "narrowcast/platform/memory_mapping.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

class CpuSolver final : public Solver {
 public:
  CpuSolver(Backend& backend, const solver::LevelKernels& kernels, int thread_count)
      : backend_(backend), kernels_(kernels), thread_count_(thread_count) {}

  int64_t GetHessianBytes(const HessianPlan& plan) const override {
    // The column order, the pivots and the temporary vectors need less than this.
    constexpr int64_t kBytesPerColumn = 64;
    // Factoring uses at most one thread for each tile, and a tile has more columns than this.
    const int64_t tile_count = plan.is_diagonal ? 0 : CeilDiv(plan.cols, 256);
    return RoundUp(plan.bytes(), kPageBytes) + plan.cols * kBytesPerColumn +
           std::min<int64_t>(thread_count_, tile_count * tile_count) * solver::kEigenBytesPerThread;
  }

  int64_t GetWorkspaceBytes(const CalibratedPlan& plan) const override {
    return solver::GetSweepBytes(plan.base.layout.grid(), thread_count_);
  }

  absl::StatusOr<std::unique_ptr<const FactoredHessian>> Factor(HessianBuffer buffer) override {
    const cpu::DefaultFloatMode float_mode;
    try {
      return solver::FactorHessian(MakeContext(), std::move(buffer));
    } catch (const std::bad_alloc&) {
      return solver::MakeAllocationError();
    }
  }

  absl::Status Quantize(const CalibratedPlan& plan, const FactoredHessian& hessian,
                        const uint8_t* input, const MutablePlanes& output) override {
    const cpu::DefaultFloatMode float_mode;
    const solver::Context context = MakeContext();
    const QuantizePlan& base = plan.base;
    // The default rule validates the inputs and writes the scales that the sweep does not select.
    absl::Status status = backend_.Quantize(base, input, output);
    NC_RETURN_IF_ERROR(context.CheckCancelled());
    if (!status.ok() || base.layout.grid().element_count() == 0) return status;
    NC_RETURN_IF_ERROR(solver::RunSweep(
        context, base, static_cast<const solver::HessianFactors&>(hessian), input, output));
    if (!base.has_input_scales && !base.has_input_global_scales) return absl::OkStatus();

    // Under a supplied scale, a code that error feedback has increased may overflow.
    absl::Status validation = backend_.ValidateWeights(base.layout, output);
    NC_RETURN_IF_ERROR(context.CheckCancelled());
    const std::optional<int64_t> index = FaultIndex(validation);
    if (!index) return validation;
    return MakeElementError({ElementErrorKind::kF32Overflow, *index}, base.layout.grid(),
                            base.origin);
  }

 private:
  solver::Context MakeContext() {
    std::call_once(pool_started_, [this] { pool_.emplace(thread_count_); });
    return {kernels_, *pool_};
  }

  Backend& backend_;
  const solver::LevelKernels kernels_;
  const int thread_count_;
  std::once_flag pool_started_;
  std::optional<cpu::ThreadPool> pool_;
};

}  // namespace

absl::StatusOr<HessianBuffer> HessianBuffer::Allocate(const HessianPlan& plan) {
  NC_ASSIGN_OR_RETURN(MemoryMapping mapping, MapAnonymous(plan.bytes()));
  return HessianBuffer(plan, {mapping.release(), mapping.get_deleter()});
}

const char* ToString(HessianFallback fallback) {
  constexpr std::array kNames = {"", "damping", "diagonal", "unweighted"};
  return kNames[std::to_underlying(fallback)];
}

absl::StatusOr<std::unique_ptr<Solver>> MakeSolver(Backend& backend, const CpuOptions& options) {
  NC_RETURN_IF_ERROR(MakeCpuBackend(options).status());
  const std::vector<std::string> names = ListCpuLevels();
  const int64_t level =
      options.level.empty() ? 0 : std::ranges::find(names, options.level) - names.begin();
  return std::make_unique<CpuSolver>(
      backend, solver::ListLevelKernels()[level],
      options.threads == 0 ? GetAvailableCpuCount() : options.threads);
}

}  // namespace narrowcast
