#include "tests/kernels/backend/guarded_implementation.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <deque>

#include "gtest/gtest.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

using conformance::Random;

constexpr uint8_t kGuardByte = 0xFF;  // NaN in most dtypes, which exposes out-of-bounds reads.

class GuardedCopy {
 public:
  // The destructor copies the bytes to `destination`. If that is null, they must be unchanged.
  GuardedCopy(Random& random, const uint8_t* source, int64_t size, uint8_t* destination)
      : source_(source), destination_(destination), size_(size) {
    const int64_t readable_bytes = RoundUp(size + 512, page_bytes_);
    begin_ =
        static_cast<uint8_t*>(mmap(nullptr, readable_bytes + page_bytes_, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (begin_ == MAP_FAILED) std::abort();
    end_ = begin_ + readable_bytes;
    mprotect(end_, page_bytes_, PROT_NONE);
    const int64_t offsets[] = {128, 129 + 2 * random.NextBelow(32), readable_bytes - size};
    data_ = begin_ + random.PickItem(offsets);
    std::fill(begin_, data_, kGuardByte);
    std::fill(std::copy_n(source, size, data_), end_, kGuardByte);
  }
  GuardedCopy(const GuardedCopy&) = delete;
  GuardedCopy& operator=(const GuardedCopy&) = delete;

  ~GuardedCopy() {
    const auto is_guard_byte = [](uint8_t byte) { return byte == kGuardByte; };
    EXPECT_TRUE(std::all_of(begin_, data_, is_guard_byte))
        << "wrote before a buffer of size " << size_;
    EXPECT_TRUE(std::all_of(data_ + size_, end_, is_guard_byte))
        << "wrote past a buffer of size " << size_;
    if (destination_ != nullptr) {
      std::copy_n(data_, size_, destination_);
    } else {
      EXPECT_TRUE(std::equal(data_, data_ + size_, source_))
          << "wrote to an input of size " << size_;
    }
    munmap(begin_, end_ - begin_ + page_bytes_);
  }

  uint8_t* data() const { return data_; }

 private:
  const int64_t page_bytes_ = sysconf(_SC_PAGESIZE);
  const uint8_t* source_;
  uint8_t* destination_;
  int64_t size_;
  uint8_t* begin_;
  uint8_t* end_;
  uint8_t* data_;
};

// The buffers of one call.
class GuardedBuffers {
 public:
  explicit GuardedBuffers(Random& random) : random_(random) {}

  uint8_t* AddInput(const uint8_t* data, int64_t size) {
    return copies_.emplace_back(random_, data, size, nullptr).data();
  }
  uint8_t* AddOutput(uint8_t* data, int64_t size) {
    return copies_.emplace_back(random_, data, size, data).data();
  }
  Planes AddInput(const Layout& layout, const Planes& planes) {
    return {AddInput(planes.codes, layout.code_bytes()),
            AddInput(planes.scales, layout.scale_bytes()),
            AddInput(planes.global_scales, layout.global_scale_bytes())};
  }
  // Returns null if `dtype` is unset.
  const uint8_t* AddInput(std::optional<Dtype> dtype, const uint8_t* data, int64_t element_count) {
    return dtype ? AddInput(data, element_count * GetDtypeInfo(*dtype).bytes) : nullptr;
  }

 private:
  Random& random_;
  std::deque<GuardedCopy> copies_;
};

}  // namespace

absl::Status GuardedImplementation::Quantize(const QuantizePlan& plan, const uint8_t* input,
                                             const MutablePlanes& output) {
  const Layout& layout = plan.layout;
  GuardedBuffers buffers(random_);
  const auto add_plane = [&](bool is_input, uint8_t* data, int64_t size) {
    return is_input ? buffers.AddInput(data, size) : buffers.AddOutput(data, size);
  };
  const MutablePlanes planes = {
      plan.scales_only ? nullptr : buffers.AddOutput(output.codes, layout.code_bytes()),
      add_plane(plan.has_input_scales, output.scales, layout.scale_bytes()),
      add_plane(plan.has_input_global_scales, output.global_scales, layout.global_scale_bytes())};
  return inner_.Quantize(
      plan, buffers.AddInput(input, layout.grid().element_count() * GetDtypeInfo(plan.input).bytes),
      planes);
}

absl::Status GuardedImplementation::Dequantize(const DequantizePlan& plan, const Planes& input,
                                               uint8_t* output) {
  GuardedBuffers buffers(random_);
  return inner_.Dequantize(plan, buffers.AddInput(plan.layout, input),
                           buffers.AddOutput(output, plan.output.bytes()));
}

absl::Status GuardedImplementation::Cast(const CastPlan& plan, const uint8_t* input,
                                         uint8_t* output) {
  GuardedBuffers buffers(random_);
  return inner_.Cast(plan, buffers.AddInput(input, plan.input.bytes()),
                     buffers.AddOutput(output, plan.output.bytes()));
}

absl::StatusOr<conformance::LinearFunction> GuardedImplementation::Load(const Layout& layout,
                                                                        const Planes& planes) {
  NC_ASSIGN_OR_RETURN(const conformance::LinearFunction multiply,
                      inner_.Load(layout, GuardedBuffers(random_).AddInput(layout, planes)));
  return [this, multiply, grid = layout.grid()](const LinearPlan& plan, const uint8_t* activations,
                                                const uint8_t* bias, uint8_t* output) {
    GuardedBuffers buffers(random_);
    return multiply(plan, buffers.AddInput(plan.input, activations, plan.rows * grid.cols),
                    buffers.AddInput(plan.bias, bias, grid.matrix_count * grid.rows),
                    buffers.AddOutput(output, plan.output.bytes()));
  };
}

absl::Status GuardedImplementation::Mlp(const MlpPlan& plan, const reference::MlpInputs& inputs,
                                        uint8_t* output) {
  GuardedBuffers buffers(random_);
  const auto guard_bias = [&](reference::Projection projection, std::optional<Dtype> bias) {
    if (!bias) return projection;
    const Grid& grid = projection.layout->grid();
    projection.bias = buffers.AddInput(bias, projection.bias, grid.matrix_count * grid.rows);
    return projection;
  };
  const auto& [gate, up, down] = inputs.projections;
  return inner_.Mlp(
      plan,
      {{guard_bias(gate, plan.biases.gate), guard_bias(up, plan.biases.up),
        guard_bias(down, plan.biases.down)},
       buffers.AddInput(plan.input, inputs.activations, plan.rows * up.layout->grid().cols),
       buffers.AddInput(plan.routing_weights, inputs.routing_weights, plan.rows * plan.top_k)},
      buffers.AddOutput(output, plan.output.bytes()));
}

}  // namespace narrowcast
