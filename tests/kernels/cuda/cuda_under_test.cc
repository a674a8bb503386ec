// Registers the CUDA backend, real or emulated depending on linkage, with the backend test suite.
#include <gtest/gtest.h>

#include "narrowcast/cuda_backend.h"
#include "tests/kernels/backend/backend_suite.h"
#include "tests/kernels/cuda/linear_kernel.h"

namespace narrowcast {
namespace {

class GpuEnvironment : public testing::Environment {
  void SetUp() override {
    const absl::Status status = MakeCudaBackend().status();
    if (absl::IsFailedPrecondition(status)) GTEST_SKIP() << "Needs a GPU: " << status.message();
  }
};

const testing::Environment* const kGpuEnvironment =
    testing::AddGlobalTestEnvironment(new GpuEnvironment);

}  // namespace

std::vector<BackendUnderTest> GetBackendsUnderTest() {
  std::vector<BackendUnderTest> backends = {
      {"cuda", [] { return MakeCudaBackend({.use_wgmma = false, .reuse_buffers = false}); }}};
  // On other GPUs, the wgmma variants of CudaLinear and CudaQueues report the skip.
  const auto make_wgmma_backend = [] { return MakeCudaBackend({.reuse_buffers = false}); };
  if (const auto backend = make_wgmma_backend(); backend.ok() && UsesWgmma(**backend)) {
    backends.push_back({"cuda_wgmma", make_wgmma_backend});
  }
  return backends;
}

}  // namespace narrowcast
