// Reads the dense values of a checkpoint's weights, one slice at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "narrowcast/checkpoint.h"
#include "narrowcast/client.h"
#include "narrowcast/element_error.h"

namespace narrowcast {

// Interprets `shape` as a stack of matrices. A vector is one row.
Grid MakeGrid(const Shape& shape);

// A range of rows and columns in consecutive matrices of a weight.
struct TensorSlice {
  int64_t matrix = 0;
  int64_t row = 0;
  int64_t col = 0;
  int64_t matrix_count = 1;  // If greater than 1, the slice must cover entire matrices.
  int64_t rows = 0;
  int64_t cols = 0;
};

// A buffer shared with the server, which grows to the largest requested size.
class ScratchBuffer {
 public:
  // Returns `bytes` of memory. The previous contents are discarded.
  absl::StatusOr<ByteSpan> Reserve(const Client& client, int64_t bytes);

 private:
  std::optional<SharedBuffer> buffer_;
};

// Not thread-safe. It reuses its buffers, which the server reads without a copy.
class WeightReader {
 public:
  explicit WeightReader(Client client) : client_(std::move(client)) {}

  // Dequantizes `slice` to `dtype` exactly as the library that wrote `weight` does. A dense weight
  // keeps its dense_dtype(). The shape is `[matrix_count, rows, cols]`, on the axes of
  // `weight.shape`. The view is valid until the next call. Error messages name the weight.
  absl::StatusOr<TensorView> Read(const Weight& weight, const TensorSlice& slice, Dtype dtype);

  // Like Read, but `slice` refers to the weight with its last two axes swapped.
  absl::StatusOr<TensorView> ReadTransposed(const Weight& weight, const TensorSlice& slice,
                                            Dtype dtype);

 private:
  absl::StatusOr<ByteSpan> Dequantize(const Weight& weight, const TensorSlice& slice, Dtype dtype);

  Client client_;
  ScratchBuffer planes_;
  ScratchBuffer values_;
  ScratchBuffer transposed_;
};

// Returns the number of infinite elements in `bytes`, which are whole elements of the dense
// `tensor` from its byte `start`. Fails with INVALID_ARGUMENT, naming the tensor, if an element is
// NaN.
absl::StatusOr<int64_t> CountInfinities(const FileRange& tensor, int64_t start, ByteView bytes);

// Prefixes `status` with the weight's `name`, and makes an element index relative to the weight.
absl::Status AnnotateWithWeight(const absl::Status& status, std::string_view name,
                                const Grid& chunk, const ChunkOrigin& origin,
                                Dtype output = Dtype::kF32);

}  // namespace narrowcast
