// Defines kEigenKernels for the instruction set of the including file; see prelude.h.
#pragma once

#include "Eigen/Cholesky"
#include "Eigen/Core"
#include "kernels/solver/matrix_kernels.h"

namespace narrowcast::solver {
namespace {

using EigenView = Eigen::Map<Eigen::MatrixXf, Eigen::Unaligned, Eigen::OuterStride<>>;

inline EigenView MakeView(const Matrix& matrix) {
  return {matrix.data, matrix.rows, matrix.cols, Eigen::OuterStride<>(matrix.stride)};
}

inline void AddProduct(const Matrix& left, const Matrix& right, const Matrix& result) {
  MakeView(result).noalias() += MakeView(left) * MakeView(right);
}

inline void SubtractTransposedProduct(const Matrix& left, const Matrix& right,
                                      const Matrix& result) {
  MakeView(result).noalias() -= MakeView(left) * MakeView(right).transpose();
}

inline bool FactorInPlace(const Matrix& matrix) {
  EigenView view = MakeView(matrix);
  // Eigen reports a non-positive pivot, but not one that is NaN.
  return Eigen::LLT<Eigen::Ref<Eigen::MatrixXf>>(view).info() == Eigen::Success &&
         view.diagonal().allFinite();
}

inline void SolveTransposed(const Matrix& lower, const Matrix& matrix) {
  EigenView factor = MakeView(lower);
  factor.transpose().triangularView<Eigen::Upper>().solveInPlace<Eigen::OnTheRight>(
      MakeView(matrix));
}

constexpr MatrixKernels kEigenKernels = {AddProduct, SubtractTransposedProduct, FactorInPlace,
                                         SolveTransposed};

}  // namespace
}  // namespace narrowcast::solver
