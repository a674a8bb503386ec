// Rule::kCalibrated: quantization that minimizes the error weighted by a Hessian. It runs on the
// CPU. docs/formats.md specifies the algorithm.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "narrowcast/backend.h"
#include "narrowcast/calibrated_plan.h"
#include "narrowcast/cpu_backend.h"

namespace narrowcast {

// The memory that a Hessian is written to and then factored in.
class HessianBuffer {
 public:
  // Returns RESOURCE_EXHAUSTED if the allocation fails. Pages become resident as they are written.
  static absl::StatusOr<HessianBuffer> Allocate(const HessianPlan& plan);

  const HessianPlan& plan() const { return plan_; }
  // `plan().bytes()` bytes of row-major f32, initially zero.
  uint8_t* data() const { return data_.get(); }

 private:
  HessianBuffer(const HessianPlan& plan, std::shared_ptr<uint8_t> data)
      : plan_(plan), data_(std::move(data)) {}

  HessianPlan plan_;
  std::shared_ptr<uint8_t> data_;
};

// What the solver substitutes for a Hessian that does not determine the weighted error.
enum class HessianFallback : uint8_t {
  kNone,
  kDamping,     // It is singular or nearly so, and most columns are weighted by the damping alone.
  kDiagonal,    // It is not positive definite after damping, so only its diagonal is used.
  kUnweighted,  // Its diagonal is zero, so all columns have equal weights.
};

// Returns "", "damping", "diagonal" or "unweighted".
const char* ToString(HessianFallback fallback);

// A validated and factored Hessian. It is immutable, so concurrent calls may share it.
class FactoredHessian {
 public:
  virtual ~FactoredHessian() = default;

  virtual const HessianPlan& plan() const = 0;
  virtual HessianFallback fallback() const = 0;
};

// Every method is thread-safe. Within a CancellationScope whose flag is set, a call returns
// CANCELLED early. An allocation failure is RESOURCE_EXHAUSTED.
class Solver {
 public:
  virtual ~Solver() = default;

  // Returns an upper bound on the memory of a Hessian, from its allocation to its destruction.
  virtual int64_t GetHessianBytes(const HessianPlan& plan) const = 0;

  // Returns an upper bound on the temporary memory of one Quantize call.
  virtual int64_t GetWorkspaceBytes(const CalibratedPlan& plan) const = 0;

  // Factors `buffer` in place, in about cols^3 / 3 operations. Returns INVALID_ARGUMENT if an
  // element is not finite, a diagonal element is negative, or the matrix is not symmetric.
  virtual absl::StatusOr<std::unique_ptr<const FactoredHessian>> Factor(HessianBuffer buffer) = 0;

  // Has the contract of Backend::Quantize for `plan.base`, and takes about rows * cols^2
  // operations. `plan` must have been planned for `hessian.plan()`. On one CPU level, the bytes of
  // a row depend only on that row, the Hessian and the scales that it shares with other rows.
  virtual absl::Status Quantize(const CalibratedPlan& plan, const FactoredHessian& hessian,
                                const uint8_t* input, const MutablePlanes& output) = 0;
};

// `backend`, of any device, runs `plan.base` and must outlive the solver. The solver starts its
// threads on first use. Returns INVALID_ARGUMENT for the `options` that MakeCpuBackend rejects.
absl::StatusOr<std::unique_ptr<Solver>> MakeSolver(Backend& backend,
                                                   const CpuOptions& options = {});

}  // namespace narrowcast
