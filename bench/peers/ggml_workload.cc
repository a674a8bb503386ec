#include "bench/peers/ggml_workload.h"

#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <memory>
#include <random>
#include <vector>

#include "narrowcast/cpu/thread_pool.h"

namespace narrowcast::bench {
namespace {

struct Matrix {
  Matrix(ggml_type type, int64_t rows, int64_t cols) : type(type), rows(rows), cols(cols) {
    std::mt19937 engine(1);
    std::normal_distribution<float> normal;
    constexpr size_t kPeriod = 262139;
    for (size_t i = 0; i < dense.size(); ++i) {
      dense[i] = i < kPeriod ? normal(engine) : dense[i - kPeriod];
    }
  }

  void Quantize(int64_t begin, int64_t end) {
    ggml_quantize_chunk(type, dense.data(), packed.data(), begin * cols, end - begin, cols,
                        nullptr);
  }
  void Dequantize(int64_t begin, int64_t end) {
    ggml_get_type_traits(type)->to_float(&packed[begin * ggml_row_size(type, cols)],
                                         &dense[begin * cols], (end - begin) * cols);
  }

  ggml_type type;
  int64_t rows;
  int64_t cols;
  std::vector<float> dense = std::vector<float>(rows * cols);
  std::vector<uint8_t> packed = std::vector<uint8_t>(rows * ggml_row_size(type, cols));
};

// A graph and its tensors. Weights are in ggml's repacked buffer type if one supports their type.
class Graph {
 public:
  // Builds y = a W^T.
  Graph(ggml_backend_t backend, const Matrix& weights, int64_t m) : backend_(backend) {
    ggml_tensor* w = AddWeights(weights, 1);
    ggml_tensor* a = ggml_new_tensor_2d(context_.get(), GGML_TYPE_F32, weights.cols, m);
    ggml_tensor* y = ggml_mul_mat(context_.get(), w, a);
    Allocate(y, y);
    SetWeights(w, weights);
    SetActivations(a, weights);
  }

  // Builds a SwiGLU block, with the routed sum that llama.cpp uses for experts.
  Graph(ggml_backend_t backend, const Matrix& gate_up, const Matrix& down, const Spec& spec)
      : backend_(backend) {
    ggml_context* context = context_.get();
    const int64_t hidden = gate_up.cols;
    ggml_tensor* up_weights = AddWeights(gate_up, std::max<int64_t>(spec.experts, 1));
    ggml_tensor* down_weights = AddWeights(down, std::max<int64_t>(spec.experts, 1));
    ggml_tensor* x = ggml_new_tensor_2d(context, GGML_TYPE_F32, hidden, spec.m);
    if (spec.experts == 0) {
      ggml_tensor* up = ggml_mul_mat(context, up_weights, x);
      Allocate(ggml_mul_mat(context, down_weights, ggml_swiglu(context, up)), up);
    } else {
      experts_ = ggml_new_tensor_2d(context, GGML_TYPE_I32, spec.top_k, spec.m);
      ggml_tensor* weights = ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, spec.top_k, spec.m);
      ggml_tensor* up = ggml_mul_mat_id(context, up_weights,
                                        ggml_reshape_3d(context, x, hidden, 1, spec.m), experts_);
      ggml_tensor* terms = ggml_mul_inplace(
          context, ggml_mul_mat_id(context, down_weights, ggml_swiglu(context, up), experts_),
          weights);
      ggml_tensor* y = nullptr;
      for (int64_t j = 0; j < spec.top_k; ++j) {
        ggml_tensor* term =
            ggml_view_2d(context, terms, hidden, spec.m, terms->nb[2], j * terms->nb[1]);
        y = j == 0 ? term : ggml_add_inplace(context, y, term);
      }
      Allocate(y, up);
      SetActivations(weights, gate_up);
    }
    SetWeights(up_weights, gate_up);
    SetWeights(down_weights, down);
    SetActivations(x, gate_up);
  }

  // `routing` is empty unless the graph has experts.
  absl::Status Run(const std::vector<int32_t>& routing) {
    if (!routing.empty())
      ggml_backend_tensor_set(experts_, routing.data(), 0, ggml_nbytes(experts_));
    const bool ok = ggml_backend_graph_compute(backend_, graph_) == GGML_STATUS_SUCCESS;
    return ok ? absl::OkStatus() : absl::InternalError("ggml_backend_graph_compute failed");
  }

 private:
  ggml_tensor* AddWeights(const Matrix& matrix, int64_t expert_count) {
    return ggml_new_tensor_3d(weight_context_.get(), matrix.type, matrix.cols, matrix.rows,
                              expert_count);
  }

  // `product` is the multiplication that selects the buffer type of the weights.
  void Allocate(ggml_tensor* output, ggml_tensor* product) {
    graph_ = ggml_new_graph(context_.get());
    ggml_build_forward_expand(graph_, output);
    weight_buffer_.reset(
        ggml_backend_alloc_ctx_tensors_from_buft(weight_context_.get(), SelectBufferType(product)));
    buffer_.reset(ggml_backend_alloc_ctx_tensors(context_.get(), backend_));
  }

  // A repacked tensor must be written in one call.
  static void SetWeights(ggml_tensor* tensor, const Matrix& matrix) {
    std::vector<uint8_t> stack;
    stack.reserve(ggml_nbytes(tensor));
    for (int64_t i = 0; i < tensor->ne[2]; ++i) stack.append_range(matrix.packed);
    ggml_backend_tensor_set(tensor, stack.data(), 0, stack.size());
  }

  static void SetActivations(ggml_tensor* tensor, const Matrix& source) {
    for (int64_t row = 0; row < ggml_nrows(tensor); ++row) {
      ggml_backend_tensor_set(tensor, &source.dense[row % source.rows * source.cols],
                              row * tensor->nb[1], tensor->nb[1]);
    }
  }

  ggml_backend_buffer_type_t SelectBufferType(ggml_tensor* output) {
    ggml_backend_dev_t device = ggml_backend_get_device(backend_);
    const auto get_extra_types =
        reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts"));
    for (ggml_backend_buffer_type_t* type = get_extra_types(device); *type != nullptr; ++type) {
      const ggml_backend_buffer_ptr probe(ggml_backend_buft_alloc_buffer(*type, 0));
      output->src[0]->buffer = probe.get();
      const bool supported = ggml_backend_dev_supports_op(device, output);
      output->src[0]->buffer = nullptr;
      if (supported) return *type;
    }
    return ggml_backend_cpu_buffer_type();
  }

  static constexpr ggml_init_params kContextParams = {1 << 20, nullptr, true};
  ggml_backend_t backend_;
  ggml_context_ptr weight_context_{ggml_init(kContextParams)};
  ggml_context_ptr context_{ggml_init(kContextParams)};
  ggml_backend_buffer_ptr weight_buffer_;
  ggml_backend_buffer_ptr buffer_;
  ggml_cgraph* graph_ = nullptr;
  ggml_tensor* experts_ = nullptr;
};

// Cycles through graphs that are constructed from `arguments`, each with `weight_bytes` of weights.
Workload MakeGraphWorkload(const Spec& spec, int64_t weight_bytes, int thread_count,
                           const auto&... arguments) {
  const std::shared_ptr<ggml_backend> backend(ggml_backend_cpu_init(), ggml_backend_free);
  ggml_backend_cpu_set_n_threads(backend.get(), thread_count);
  auto graphs = std::make_shared<std::vector<Graph>>();
  for (int64_t i = 0; i < GetCopyCount(weight_bytes); ++i) {
    graphs->emplace_back(backend.get(), arguments...);
  }
  return {{}, [backend, graphs, routings = MakeRoutings(spec), index = 0UZ]() mutable {
            ++index;
            return (*graphs)[index % graphs->size()].Run(routings[index % routings.size()]);
          }};
}

}  // namespace

absl::StatusOr<Workload> MakeGgmlWorkload(const Spec& spec, const std::string& type_name,
                                          int thread_count) {
  ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  int type = 0;
  while (type < GGML_TYPE_COUNT && type_name != ggml_type_name(static_cast<ggml_type>(type)))
    ++type;
  if (type == GGML_TYPE_COUNT) return absl::UnimplementedError("ggml has no type " + type_name);

  auto pool = std::make_shared<cpu::ThreadPool>(thread_count);
  const auto for_each_row = [pool](Matrix& matrix, void (Matrix::*method)(int64_t, int64_t)) {
    pool->ParallelFor(matrix.rows, std::ssize(matrix.dense),
                      [&](int64_t begin, int64_t end) { (matrix.*method)(begin, end); });
    return absl::OkStatus();
  };
  Matrix matrix(static_cast<ggml_type>(type), spec.shape[0], spec.shape[1]);
  for_each_row(matrix, &Matrix::Quantize).IgnoreError();
  if (spec.call == Call::kLinear) {
    return MakeGraphWorkload(spec, std::ssize(matrix.packed), thread_count, matrix, spec.m);
  }
  if (spec.call == Call::kMlp) {
    Matrix gate_up(matrix.type, 2 * matrix.cols, matrix.rows);
    for_each_row(gate_up, &Matrix::Quantize).IgnoreError();
    const int64_t weight_bytes = 3 * std::ssize(matrix.packed) * std::max<int64_t>(spec.experts, 1);
    return MakeGraphWorkload(spec, weight_bytes, thread_count, gate_up, matrix, spec);
  }

  auto copies =
      std::make_shared<std::vector<Matrix>>(GetCopyCount(4 * std::ssize(matrix.dense)), matrix);
  const auto method = spec.call == Call::kQuantize ? &Matrix::Quantize : &Matrix::Dequantize;
  return Workload{{}, [=, index = 0UZ]() mutable {
                    return for_each_row((*copies)[++index % copies->size()], method);
                  }};
}

}  // namespace narrowcast::bench
