// The dense linear algebra of the solver. eigen/ defines it for each vector width.
#pragma once

#include <cstdint>

namespace narrowcast::solver {

// A view of a column-major matrix.
struct Matrix {
  float* data;
  int64_t rows;
  int64_t cols;
  int64_t stride;

  float& operator[](int64_t row, int64_t col) const { return data[col * stride + row]; }
  Matrix Slice(int64_t row, int64_t col, int64_t row_count, int64_t col_count) const {
    return {&(*this)[row, col], row_count, col_count, stride};
  }
};

// A multiple of the height of Eigen's register tile at every vector width. In a product with a
// multiple of this many rows, every row is computed by the same sequence of operations.
inline constexpr int64_t kRowGroupSize = 48;

// Each function runs on the calling thread, and may throw std::bad_alloc.
struct MatrixKernels {
  // Computes result += left * right.
  void (*add_product)(const Matrix& left, const Matrix& right, const Matrix& result);
  // Computes result -= left * right^T.
  void (*subtract_transposed_product)(const Matrix& left, const Matrix& right,
                                      const Matrix& result);
  // Replaces the lower triangle with its Cholesky factor. Returns false if it has none.
  bool (*factor)(const Matrix& matrix);
  // Computes matrix = matrix * lower^-T, reading only the lower triangle of `lower`.
  void (*solve_transposed)(const Matrix& lower, const Matrix& matrix);
};

extern const MatrixKernels kAvx512MatrixKernels;
extern const MatrixKernels kAvx2MatrixKernels;
extern const MatrixKernels kBaselineMatrixKernels;

}  // namespace narrowcast::solver
