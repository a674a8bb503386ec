"""The calibrated rule for nvfp4 and mxfp4 in PyTorch, as the solver benchmark's baseline."""

import torch
from torch import Tensor

DAMPING = 0.01
BLOCK_SIZES = {"nvfp4": 16, "mxfp4": 32}


def round_to_e2m1(values: Tensor) -> Tensor:
    """Round f32 values to the E2M1 grid, with ties to even and saturation at 6."""
    values = values.clamp(-6, 6)
    # The ulp of offset equals the grid step at each value: 0.5, 1 or 2.
    offset = (
        (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(1.5 * 2**22)
    )
    return values.add_(offset).sub_(offset)


def list_candidate_scales(block_maximum: Tensor, global_scale: Tensor, format_name: str) -> Tensor:
    """Map block_maximum [row] to representable scales [candidate, row]."""
    if format_name == "mxfp4":
        exponent = torch.log2(block_maximum / 6).ceil()
        return torch.exp2((exponent + torch.arange(-1, 2)[:, None]).clamp(-126, 125))
    base_byte = (
        (block_maximum / 6 / global_scale)
        .clamp(2**-6, 448)
        .to(torch.float8_e4m3fn)
        .view(torch.uint8)
    )
    scale_bytes = (base_byte.int() + torch.arange(-3, 8)[:, None]).clamp(0x08, 0x7E)
    return scale_bytes.to(torch.uint8).view(torch.float8_e4m3fn).float() * global_scale


def compute_column_order(hessian: Tensor, block_size: int) -> Tensor:
    """Order the blocks, and the columns within each block, by descending Hessian diagonal."""
    diagonal = hessian.diag().view(-1, block_size)
    columns = (
        diagonal.argsort(dim=1, descending=True) + block_size * torch.arange(len(diagonal))[:, None]
    )
    return columns[diagonal.sum(1).argsort(descending=True)].flatten()


def factor_inverse_hessian(hessian: Tensor) -> Tensor:
    """Return upper triangular U such that U^T U is the inverse of the damped hessian."""
    identity = torch.eye(len(hessian))
    damped = hessian + DAMPING * hessian.diag().mean() * identity
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)  # damped = upper upper^T
    inverse: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return inverse


def quantize_block(
    targets: Tensor, factor: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run GPTQ on targets [column, row] under each of scales [candidate, row].

    Return the codes, scale and normalized errors of the candidate with the least loss in each row.
    """
    errors = targets[:, None].repeat(1, len(scales), 1)  # [column, candidate, row]
    codes = torch.empty_like(errors)
    for index in range(len(targets)):
        codes[index] = round_to_e2m1(errors[index] / scales)
        errors[index].addcmul_(codes[index], scales, value=-1).div_(factor[index, index])
        errors[index + 1 :].addcmul_(
            factor[index, index + 1 :, None, None], errors[index], value=-1
        )
    best = errors.square().sum(0).min(0).indices
    rows = torch.arange(len(best))
    return codes[:, best, rows], scales[best, rows], errors[:, best, rows]


def quantize_matrix(weight: Tensor, hessian: Tensor, format_name: str) -> tuple[Tensor, Tensor]:
    """Return E2M1 values [row, column] and scales [row, block], in the original column order.

    An NVFP4 scale is returned as the product of the E4M3 block scale and the global scale.
    """
    block_size = BLOCK_SIZES[format_name]
    global_scale = (weight.abs().max() / 2688).clamp(min=2**-120)
    order = compute_column_order(hessian, block_size)
    factor = factor_inverse_hessian(hessian[order][:, order])
    columns = weight.T[order].contiguous()
    codes, errors = torch.empty_like(columns), torch.empty_like(columns)
    scales = torch.empty(len(columns) // block_size, len(weight))
    for start in range(0, len(columns), block_size):
        block = slice(start, start + block_size)
        targets = columns[block] - factor[:start, block].T @ errors[:start]
        candidates = list_candidate_scales(targets.abs().amax(0), global_scale, format_name)
        codes[order[block]], scales[order[start] // block_size], errors[block] = quantize_block(
            targets, factor[block, block], candidates
        )
    return codes.T, scales.T
