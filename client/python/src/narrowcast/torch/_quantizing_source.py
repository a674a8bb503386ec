"""Provides a model's weights by quantizing and uploading them."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .._client import Client
from .._error import Error, make_invalid_argument
from .._operations.hessians import Hessian
from .._quantized import Layout, Quantized
from ..calibration._hessians import try_drop_hessian
from ._calibration import Calibration
from ._expert_detection import ExpertsStructure
from ._fused_weights import FusedWeights, get_row_offsets
from ._remote_weights import ExpertStack
from ._selection import Layers, get_default_rule


class QuantizingSource:
    """The counterpart of ServedSource."""

    def __init__(
        self,
        client: Client,
        format: str,
        block: tuple[int, int] | None,
        rule: str | None,
        is_calibrated: bool,
    ) -> None:
        self._client = client
        self._formats = client._async_client._connection.formats
        # An invalid format or block raises here, and skips no layer.
        self._layout = Layout(self._formats, format, (0, 0), block)
        info = self._layout.format
        if is_calibrated and rule is not None:
            raise make_invalid_argument(f"calibration replaces the rule; omit rule={rule!r}")
        if is_calibrated and not info.supports_calibration:
            names = sorted({f.name for f in self._formats.values() if f.supports_calibration})
            raise make_invalid_argument(f"calibration needs one of {names}, got {format}")
        self._rule = get_default_rule(info.name) if rule is None else rule
        self._options: dict[str, Any] = {"format": format, "block": block}
        self._calibration: Calibration | None = None
        self.fallbacks: dict[str, str] = {}

    def calibrate(
        self, model: torch.nn.Module, batches: Iterable[Any], modules: Mapping[str, torch.nn.Module]
    ) -> None:
        weights = {
            f"{module_name}.{name}": parameter
            for module_name, module in modules.items()
            for name, parameter in module.named_parameters()
            if not name.endswith("bias")
        }
        self._calibration = Calibration(model, batches, weights)

    def get_unsupported_reason(self, name: str, layer: torch.nn.Linear) -> str:
        return self._check_shapes([layer.weight.shape]) if layer.weight.numel() else "it is empty"

    def get_unsupported_experts_reason(
        self, name: str, module: torch.nn.Module, structure: ExpertsStructure
    ) -> str:
        return self._check_shapes(structure.shapes.values())

    def _check_shapes(self, shapes: Iterable[Sequence[int]]) -> str:
        try:
            for shape in shapes:
                Layout(self._formats, self._layout.format.name, shape, self._layout.block)
        except Error as error:
            return error.message
        return ""

    def get_block_rows(self, name: str) -> int:
        return self._layout.block[0]

    def make_weights(self, bank_groups: list[Layers], affinity: str) -> list[FusedWeights]:
        """Takes sibling layers, grouped by the bank that they may share, and keeps their order."""
        layers = {name: layer for group in bank_groups for name, layer in group.items()}
        dense = [_to_host(layer.weight) for layer in layers.values()]
        hessians = [self._take_hessian(f"{name}.weight") for name in layers]
        weights = zip((f"{name}.weight" for name in layers), dense, hessians, strict=True)
        parts = iter(self._quantize_siblings(weights, self._make_options(dense)))
        return [
            bank
            for group in bank_groups
            for bank in _upload_weights(self._client, [next(parts) for _ in group], affinity)
        ]

    def make_stacks(
        self, name: str, module: torch.nn.Module, structure: ExpertsStructure, affinity: str
    ) -> dict[str, ExpertStack]:
        """Splits concatenated gate and up rows, as the converter does, so no block spans both."""
        stacks = {}
        for role in structure.shapes:
            dense = _to_host(module.get_parameter(f"{role}_proj"))
            dense = dense.mT.contiguous() if structure.is_transposed else dense
            is_split = role == "gate_up" and not structure.formula.interleaved
            roles = ["gate", "up"] if is_split else [role]
            parts = self._quantize_stacks(f"{name}.{role}_proj", dense.chunk(len(roles), 1))
            for part_role, q in zip(roles, parts, strict=True):
                bank = self._client.load(q, affinity=affinity)
                stacks[part_role] = ExpertStack(self._client, bank, q)
        return stacks

    def _quantize_stacks(self, name: str, stacks: Sequence[torch.Tensor]) -> list[Quantized]:
        """Quantizes stacks that have the same inputs, with one global scale for each expert."""
        options = self._make_options(stacks)
        if self._calibration is None:
            return self._quantize_siblings([(name, stack, None) for stack in stacks], options)
        experts = []
        for expert, matrices in enumerate(zip(*stacks, strict=True)):
            hessian = self._take_hessian(name, expert)
            scale = {key: value[expert] for key, value in options.items() if key == "global_scale"}
            weights = [(f"{name}[{expert}]", matrix, hessian) for matrix in matrices]
            experts.append(self._quantize_siblings(weights, options | scale))
        return [_stack_weights(parts) for parts in zip(*experts, strict=True)]

    def _make_options(self, siblings: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Gives `siblings` one global scale, whether or not they will share a bank."""
        if not self._layout.format.has_global_scale:
            return self._options
        # A global scale does not depend on the rule, so this pass uses the fastest rule.
        scales = [self._client.quantize(w, **self._options, scales_only=True) for w in siblings]
        largest = torch.stack([q.global_scale for q in scales]).amax(0)
        adjusted = torch.stack([_adjust_global_scale(scale) for scale in largest.flatten()])
        return self._options | {"global_scale": adjusted.view_as(largest)}

    def _take_hessian(self, name: str, expert: int | None = None) -> torch.Tensor | None:
        statistics = self._calibration.take_statistics(name, expert) if self._calibration else None
        if statistics and statistics.is_singular:
            label = name if expert is None else f"{name}[{expert}]"
            self.fallbacks[label] = "it had fewer tokens than columns, so its Hessian was shrunk"
        return statistics.compute_hessian() if statistics else None

    def _quantize_siblings(
        self,
        weights: Iterable[tuple[str, torch.Tensor, torch.Tensor | None]],
        options: dict[str, Any],
    ) -> list[Quantized]:
        """Takes names, values and Hessians. The server factors a shared Hessian only once."""
        client, results = self._client, []
        resident_hessians: dict[torch.Tensor, Hessian] = {}
        with contextlib.ExitStack() as cleanup:
            for name, weight, hessian in weights:
                if hessian is None:
                    results.append(client.quantize(weight, rule=self._rule, **options))
                    if self._calibration is not None:
                        self.fallbacks[name] = "no token reached it, so it has the default rule"
                    continue
                if hessian.dim() == 2 and hessian not in resident_hessians:
                    resident_hessians[hessian] = client.load_hessian(hessian, options["format"])
                    cleanup.callback(try_drop_hessian, client, resident_hessians[hessian])
                source = resident_hessians.get(hessian, hessian)
                results.append(q := client.quantize(weight, hessian=source, **options))
                if hessian.dim() == 1:
                    self.fallbacks[name] = "few tokens reached it, so only the diagonal was used"
                elif q.hessian_fallback:
                    self.fallbacks[name] = f"its Hessian is singular ({q.hessian_fallback})"
        return results


def _to_host(weight: torch.Tensor) -> torch.Tensor:
    """The codes are then on the CPU too, where a bank keeps them for reloads."""
    return weight if weight.is_meta else weight.detach().cpu()


def _stack_weights(parts: Sequence[Quantized]) -> Quantized:
    first = parts[0]
    data, scales = torch.stack([q.data for q in parts]), torch.stack([q.scales for q in parts])
    has_global_scale = first.global_scale is not None
    global_scale = torch.stack([q.global_scale for q in parts]) if has_global_scale else None
    shape = len(parts), *first.shape
    return Quantized(first.format, shape, data, scales, first.block, global_scale)


def _adjust_global_scale(scale: torch.Tensor) -> torch.Tensor:
    """Lowers `scale` by a few ulps, as the converter does because it stores the reciprocal.

    Dividing by that reciprocal must yield the same bf16 values as multiplying by `scale`. Up to a
    power of two, a block scale is one of eight values and a code is 1 or 1.5.
    """
    block_scales, codes = scale.new_tensor(range(8, 16)), scale.new_tensor([[1], [1.5]])
    while True:
        reciprocal = 1 / scale
        divided, multiplied = codes * (block_scales / reciprocal), codes * (block_scales * scale)
        if 1 / reciprocal == scale and torch.equal(divided.bfloat16(), multiplied.bfloat16()):
            return scale
        scale = torch.nextafter(scale, torch.zeros_like(scale))


def _upload_weights(client: Client, parts: list[Quantized], affinity: str) -> list[FusedWeights]:
    """Uploads `parts` as one bank, or as one bank each if block padding would dominate."""
    row_counts = [q.shape[0] for q in parts]
    block_rows, _ = parts[0].block or (1, 1)
    if len(parts) > 1 and block_rows <= min(row_counts):
        fused = _concatenate_weights(parts, get_row_offsets(row_counts, block_rows))
        return [FusedWeights(client, client.load(fused, affinity=affinity), row_counts, fused)]
    return [FusedWeights(client, client.load(q, affinity=affinity), q.shape[:1], q) for q in parts]


def _concatenate_weights(parts: list[Quantized], row_offsets: list[int]) -> Quantized:
    last = parts[-1]
    data = last.data.new_zeros(row_offsets[-1] + last.shape[0], last.data.shape[1])
    for q, row_offset in zip(parts, row_offsets, strict=True):
        data[row_offset : row_offset + q.shape[0]] = q.data
    scales = torch.cat([q.scales for q in parts])
    shape = len(data), last.shape[1]
    return Quantized(last.format, shape, data, scales, last.block, last.global_scale)
