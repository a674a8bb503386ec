// Times the solver on one layer, for solver_benchmark.py.
//
//   solver_worker FORMAT ROWS COLS THREADS [LEVEL]
//
// It reads an f32 Hessian and then bf16 weights from stdin. It writes one line of JSON and then the
// dequantized weights in f32.
#include <chrono>
#include <cstdio>
#include <fstream>
#include <print>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "narrowcast/solver.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

absl::Status ReadInput(uint8_t* data, size_t bytes) {
  if (std::fread(data, 1, bytes, stdin) == bytes) return absl::OkStatus();
  return absl::InvalidArgumentError("stdin is shorter than the Hessian and the weights");
}

// getrusage would include the parent's memory from before the exec.
int64_t ReadPeakResidentBytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) continue;
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes << 10;
}

absl::Status RunWorker(std::span<char*> arguments) {
  int64_t rows = 0;
  int64_t cols = 0;
  CpuOptions options;
  if (arguments.size() < 4 || !absl::SimpleAtoi(arguments[1], &rows) ||
      !absl::SimpleAtoi(arguments[2], &cols) || !absl::SimpleAtoi(arguments[3], &options.threads)) {
    return absl::InvalidArgumentError("usage: solver_worker FORMAT ROWS COLS THREADS [LEVEL]");
  }
  if (arguments.size() > 4) options.level = arguments[4];
  NC_ASSIGN_OR_RETURN(const auto backend, MakeCpuBackend(options));
  NC_ASSIGN_OR_RETURN(const auto solver, MakeSolver(*backend, options));
  NC_ASSIGN_OR_RETURN(const auto hessian_spec,
                      TensorSpec::Create(Dtype::kF32, {cols, cols}, "hessian"));
  NC_ASSIGN_OR_RETURN(const auto spec, TensorSpec::Create(Dtype::kBf16, {rows, cols}, "weights"));
  NC_ASSIGN_OR_RETURN(const auto hessian_plan, PlanHessian(hessian_spec, arguments[0]));
  NC_ASSIGN_OR_RETURN(const auto plan, PlanCalibratedQuantize(spec, arguments[0], hessian_plan));
  const Layout& layout = plan.base.layout;

  NC_ASSIGN_OR_RETURN(HessianBuffer buffer, HessianBuffer::Allocate(hessian_plan));
  std::vector<uint8_t> weights(spec.bytes());
  NC_RETURN_IF_ERROR(ReadInput(buffer.data(), hessian_plan.bytes()));
  NC_RETURN_IF_ERROR(ReadInput(weights.data(), weights.size()));
  std::vector<uint8_t> codes(layout.code_bytes());
  std::vector<uint8_t> scales(layout.scale_bytes());
  std::vector<uint8_t> global_scales(layout.global_scale_bytes());
  const MutablePlanes planes{codes.data(), scales.data(), global_scales.data()};

  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  const auto start = Clock::now();
  NC_ASSIGN_OR_RETURN(const auto hessian, solver->Factor(std::move(buffer)));
  const auto factored = Clock::now();
  NC_RETURN_IF_ERROR(solver->Quantize(plan, *hessian, weights.data(), planes));
  const auto finished = Clock::now();
  std::println(R"({{"factor_seconds": {}, "sweep_seconds": {}, "peak_bytes": {}}})",
               Seconds(factored - start).count(), Seconds(finished - factored).count(),
               ReadPeakResidentBytes());

  NC_ASSIGN_OR_RETURN(const DequantizePlan dequantize, PlanDequantize(layout, Dtype::kF32));
  std::vector<uint8_t> values(dequantize.output.bytes());
  NC_RETURN_IF_ERROR(backend->Dequantize(dequantize, planes, values.data()));
  if (std::fwrite(values.data(), 1, values.size(), stdout) == values.size()) {
    return absl::OkStatus();
  }
  return absl::InternalError("cannot write the dequantized weights to stdout");
}

}  // namespace
}  // namespace narrowcast

int main(int argc, char** argv) {
  const absl::Status status = narrowcast::RunWorker(std::span(argv, argc).subspan(1));
  if (!status.ok()) std::println(stderr, "{}", status.ToString());
  return status.ok() ? 0 : 1;
}
