"""Compensates for the error of each row of a weight in the rows that are quantized after it.

With the residual R, the Hessian H of the inputs and the covariance G of the output gradients, the
loss is about trace(R^T G R H). The server's rule minimizes it along each row, for G = I. This
module does the same down the columns, a block of rows at a time, by shifting the server's input.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import torch

from .._client import Client
from .._quantized import Quantized
from ._hessians import InputStatistics

# Rows are coupled within groups of at most this size, which bounds the time and memory of G.
_MAX_GROUP_ROWS = 4096
# The rows of one block do not compensate for each other, but the server solves them in parallel.
_MIN_BLOCK_COUNT = 12
_MAX_BLOCK_ROWS = 192
_DAMPING = 1e-3

# Returns the gradients `[tokens, len(rows)]` of the given rows of one matrix.
GradientReader = Callable[[range], torch.Tensor]


def quantize_with_row_feedback(
    client: Client,
    quantize: Callable[[torch.Tensor], Quantized],
    matrices: Sequence[torch.Tensor],
    readers: Sequence[GradientReader],
) -> list[Quantized]:
    """Quantizes `matrices` of one shape and one input, and couples their rows of equal index.

    `quantize` must give each row the same scales and codes, whichever rows are passed with it.
    """
    row_count = len(matrices[0])
    group_count = -(-row_count * len(matrices) // _MAX_GROUP_ROWS)
    bounds = [row_count * index // group_count for index in range(group_count + 1)]
    blocks, row_indices = [], []
    for begin, end in itertools.pairwise(bounds):
        order, factor = _factor_covariance(torch.cat([r(range(begin, end)) for r in readers], 1))
        values = torch.cat([matrix[begin:end] for matrix in matrices])[order].float()
        blocks += _quantize_blocks(client, quantize, values, factor)
        indices = [torch.arange(begin, end) + i * row_count for i in range(len(matrices))]
        row_indices.append(torch.cat(indices)[order])
    positions = torch.cat(row_indices).argsort()
    data = torch.cat([block.data for block in blocks])[positions].split(row_count)
    scales = torch.cat([block.scales for block in blocks])[positions].split(row_count)
    shape = tuple(matrices[0].shape)
    return [
        dataclasses.replace(blocks[0], shape=shape, data=matrix_data, scales=matrix_scales)
        for matrix_data, matrix_scales in zip(data, scales, strict=True)
    ]


def _factor_covariance(gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the rows by ascending variance, and the Cholesky factor of G in that order."""
    # The norms have a heavy tail, so a token counts by its norm instead of its squared norm.
    norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
    statistics = InputStatistics(gradients.shape[1])
    statistics.add_tokens(gradients.mul_((norms * norms.mean()).rsqrt()).nan_to_num_(0, 0, 0))
    covariance = statistics.compute_hessian()
    covariance = covariance.diag() if covariance.ndim == 1 else covariance
    variances = covariance.diagonal()
    variances += _DAMPING * variances.mean() if variances.any() else 1
    order = variances.argsort(stable=True)
    return order, torch.linalg.cholesky(covariance[order][:, order])


def _quantize_blocks(
    client: Client,
    quantize: Callable[[torch.Tensor], Quantized],
    values: torch.Tensor,
    factor: torch.Tensor,
) -> list[Quantized]:
    """Runs from the last block to the first, and replaces `values` by the residuals."""
    block_rows = min(16 * -(-len(values) // (16 * _MIN_BLOCK_COUNT)), _MAX_BLOCK_ROWS)
    blocks = []
    for end in range(len(values), 0, -block_rows):
        rows = slice(max(end - block_rows, 0), end)
        # This shift minimizes |factor[:, rows]^T R|, given the residuals of the later rows.
        coupled = factor[end:, rows].T @ values[end:]
        shift = torch.linalg.solve_triangular(factor[rows, rows].T, coupled, upper=True)
        blocks.append(quantize(values[rows] + shift))
        values[rows] -= client.dequantize(blocks[-1], dtype="f32")
    return blocks[::-1]
