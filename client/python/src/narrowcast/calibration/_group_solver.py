"""Quantizes the weights of one fused group on a server, from the statistics of their inputs."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .._client import Client
from .._quantized import Quantized
from ._converter import FOUR_BIT_FORMATS, FusedGroup, PlannedWeight
from ._gradients import OutputGradients
from ._hessians import InputStatistics, WeightKey, try_drop_hessian
from ._row_feedback import quantize_with_row_feedback
from ._streamed_model import StreamedModel

# The largest E4M3 scale times the largest E2M1 code.
_NVFP4_RANGE = 448 * 6
_PLANES = {"codes": "data", "scales": "scales", "global_scale": "global_scale"}


class _Matrix(NamedTuple):
    weight: PlannedWeight
    stack_index: int | None  # The expert, if `weight` is a whole stack.
    statistics: InputStatistics | None


class GroupSolver:
    """With `activations`, each NVFP4 weight also gets the global scale of its input."""

    def __init__(
        self,
        client: Client,
        model: StreamedModel,
        activations: bool,
        gradients: OutputGradients | None,
    ) -> None:
        self._client, self._model = client, model
        self._activations, self._gradients = activations, gradients

    def solve(
        self,
        group: FusedGroup,
        statistics: Mapping[WeightKey, InputStatistics],
        on_matrix: Callable[[float], Any],
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Returns the converter's precomputed tensors, and each fallback by its matrix's name."""
        matrices = [matrix for weight in group for matrix in self._split(weight, statistics)]
        scale_groups = defaultdict(list)
        for matrix in matrices:
            scale_groups[matrix.weight.scale_group, matrix.stack_index].append(matrix)
        results: dict[str, list[Quantized]] = defaultdict(list)
        fallbacks = {}
        for members in scale_groups.values():
            for (weight, index, _), quantized, fallback in self._solve_scale_group(members):
                results[weight.name].append(quantized)
                if fallback:
                    fallbacks[weight.name + ("" if index is None else f"[{index}]")] = fallback
                on_matrix(1 / len(matrices))
        tensors: dict[str, torch.Tensor] = {}
        for weight in group:
            tensors |= _stack_planes(weight, results.pop(weight.name))
        if self._activations and group[0].format == "nvfp4":
            tensors |= self._compute_input_scales(matrices)
        return tensors, fallbacks

    def _split(
        self, weight: PlannedWeight, statistics: Mapping[WeightKey, InputStatistics]
    ) -> list[_Matrix]:
        parameter = self._model.loader.targets.get(weight.source, "")
        if len(weight.shape) == 3:
            indices = range(weight.shape[0])
            matrices = [_Matrix(weight, i, statistics.get((parameter, i))) for i in indices]
        else:
            found = statistics.get((parameter, None))
            found = found or statistics.get((parameter, _get_expert_index(weight)))
            matrices = [_Matrix(weight, None, found)]
        return [
            matrix._replace(statistics=None)
            if matrix.statistics and matrix.statistics.cols != weight.shape[-1]
            else matrix
            for matrix in matrices
        ]

    def _solve_scale_group(self, matrices: list[_Matrix]) -> list[tuple[_Matrix, Quantized, str]]:
        first = matrices[0].weight
        options: dict[str, Any] = {"format": first.format, "block": first.block}
        if first.format == "nvfp4" and (len(matrices) > 1 or self._has_gradients(matrices[0])):
            scales: list[Any] = [
                self._client.quantize(self._read(matrix), scales_only=True, **options).global_scale
                for matrix in matrices
            ]
            options["global_scale"] = max(scales)
        results = []
        for statistics, group in itertools.groupby(matrices, lambda matrix: matrix.statistics):
            members = list(group)
            if statistics is None:
                for matrix in members:
                    quantized = self._quantize(options, self._read(matrix), matrix.weight.rule)
                    results.append((matrix, quantized, "unreached"))
                continue
            if not statistics.max_magnitude.isfinite():
                raise ValueError(f"the input of {first.name} has NaN or Inf; check the checkpoint")
            with self._load_hessian(statistics, first.format) as (hessian, fallback):
                outputs = self._quantize_calibrated(members, options | {"hessian": hessian})
            results += zip(members, outputs, itertools.repeat(fallback))
        return results

    def _quantize_calibrated(
        self, matrices: list[_Matrix], options: dict[str, Any]
    ) -> list[Quantized]:
        quantize = functools.partial(self._quantize, options)
        if not self._gradients or not all(map(self._has_gradients, matrices)):
            return [quantize(self._read(matrix)) for matrix in matrices]
        # The gradients of one neuron's rows in gate and up are strongly correlated.
        is_pair = len(matrices) == 2 and matrices[0].weight.shape == matrices[1].weight.shape
        results = []
        for coupled in [matrices] if is_pair else [[matrix] for matrix in matrices]:
            readers = [functools.partial(self._gradients.read_gradients, m.weight) for m in coupled]
            values = list(map(self._read, coupled))
            results += quantize_with_row_feedback(self._client, quantize, values, readers)
        return results

    def _has_gradients(self, matrix: _Matrix) -> bool:
        """Row feedback needs a format whose rows share no block scale."""
        weight, gradients = matrix.weight, self._gradients
        return bool(
            gradients and weight.format in FOUR_BIT_FORMATS and gradients.has_weight(weight)
        )

    def _quantize(
        self, options: dict[str, Any], values: torch.Tensor, rule: str | None = None
    ) -> Quantized:
        scales = self._compute_scales(values, options)
        rule = rule if scales is None else None
        return self._client.quantize(values, rule=rule, scales=scales, **options)

    def _compute_scales(self, values: torch.Tensor, options: dict[str, Any]) -> Any:
        """Rounds f32 scales up to bf16, to which transformers can cast them. Otherwise None."""
        if options["format"] != "block_fp8_f32":
            return None
        options = {"format": options["format"], "block": options["block"], "scales_only": True}
        bits = self._client.quantize(values, **options).scales.view(torch.int32)
        return ((bits + 0xFFFF) & ~0xFFFF).view(torch.float32)

    @contextmanager
    def _load_hessian(self, statistics: InputStatistics, format: str) -> Iterator[tuple[Any, str]]:
        """Yields the `hessian` argument of `quantize`, and its fallback."""
        values = statistics.compute_hessian()
        if values.ndim == 1:
            yield values, "diagonal"
            return
        hessian = self._client.load_hessian(values, format)
        try:
            yield hessian, "shrinkage" if statistics.is_singular else hessian.fallback
        finally:
            try_drop_hessian(self._client, hessian)

    def _read(self, matrix: _Matrix) -> torch.Tensor:
        source = self._model.checkpoint.read_tensor(matrix.weight.source)
        values = matrix.weight.slice_source(source)
        return values if matrix.stack_index is None else values[matrix.stack_index]

    def _compute_input_scales(self, matrices: list[_Matrix]) -> dict[str, torch.Tensor]:
        """The experts of a layer share the largest input, because a rare expert sees few tokens."""
        targets = self._model.loader.targets
        by_parameter: dict[str | None, float] = defaultdict(float)
        for weight, _, statistics in matrices:
            key = targets.get(weight.source)
            magnitude = statistics.max_magnitude.item() if statistics else 0
            by_parameter[key] = max(by_parameter[key], magnitude)
        by_scale_group: dict[str, float] = defaultdict(float)
        for weight, _, _ in matrices:
            magnitude = by_parameter[targets.get(weight.source)]
            by_scale_group[weight.scale_group] = max(by_scale_group[weight.scale_group], magnitude)
        scales = {}
        for weight, _, _ in matrices:
            if not (magnitude := by_scale_group[weight.scale_group]):
                raise ValueError(
                    f"--activations needs an input of {weight.name}, but the text gave it none; "
                    "pass more text, or --exclude it"
                )
            scales[f"{weight.name}.input_global_scale"] = torch.tensor([_NVFP4_RANGE / magnitude])
        return scales


def _get_expert_index(weight: PlannedWeight) -> int | None:
    if weight.expert is not None:
        return weight.expert
    indices = re.findall(r"(?<=[._])\d+(?=\.)", weight.source)
    return int(indices[-1]) if indices else None


def _stack_planes(weight: PlannedWeight, results: list[Quantized]) -> dict[str, torch.Tensor]:
    tensors = {}
    for suffix, attribute in _PLANES.items():
        if getattr(results[0], attribute) is not None:
            stack = torch.stack([getattr(result, attribute) for result in results])
            is_stack = len(weight.shape) == 3 or suffix == "global_scale"
            tensors[f"{weight.name}.{suffix}"] = stack if is_stack else stack[0]
    return tensors


def read_quantized(file: Any, weight: PlannedWeight) -> Quantized:
    """Reads `weight` from an open file of the tensors that `GroupSolver.solve` returned."""
    planes = {
        attribute: file.get_tensor(f"{weight.name}.{suffix}")
        for suffix, attribute in _PLANES.items()
        if suffix != "global_scale" or weight.format == "nvfp4"
    }
    return Quantized(weight.format, weight.shape, block=weight.block, **planes)
