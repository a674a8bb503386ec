"""Estimates how much KL divergence the quantization of each group causes.

The second-order estimate is half the sum of (g_i e_i)^2 over tokens and output channels i, where e
is the change in a layer's output and g is a random gradient at that output, for which g g^T
estimates the Fisher information. Products of different tokens are omitted, because their errors are
nearly uncorrelated. So are those of different channels, unless row feedback has correlated them.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch

from .._client import Client
from ._backward import run_backward_pass, select_window_indices, split_batches
from ._calibrator import assign_groups
from ._converter import FusedGroup
from ._group_solver import read_quantized
from ._products import Observer, Product
from ._progress import show_progress
from ._state import State
from ._streamed_model import Parameters, StreamedModel, Unit

_MAX_TOKENS = 4096


class SensitivityMeter:
    """Runs the model forward and backward, with one unit loaded at a time."""

    def __init__(
        self,
        client: Client,
        model: StreamedModel,
        state: State,
        groups: Sequence[FusedGroup],
        has_row_feedback: bool,
    ) -> None:
        self._client, self._model, self._state, self._groups = client, model, state, groups
        self._has_row_feedback = has_row_feedback
        self._unit_groups = assign_groups(model, groups)
        self._sums: dict[str, float] = defaultdict(float)  # By parameter.

    def measure(self, windows: torch.Tensor) -> list[float]:
        """Returns the estimate for each group, in nats per token."""
        windows = windows[select_window_indices(windows, _MAX_TOKENS)]
        batches = split_batches(windows)
        with show_progress("measuring sensitivity", len(batches)) as progress:
            for index, batch in enumerate(batches):
                # Row feedback is fitted to the gradients of the seeds from 0 up.
                seed, directory = -1 - index, self._state.directory
                run_backward_pass(self._model, batch, seed, self._make_observer, directory)
                progress.update()
        targets = self._model.loader.targets
        parameter_names = [{targets.get(w.source, "") for w in group} for group in self._groups]
        return [
            sum(self._sums[name] for name in sorted(names)) / 2 / windows.numel()
            for names in parameter_names
        ]

    def _make_observer(self, unit: Unit) -> Observer | None:
        if unit not in self._unit_groups:
            return None
        return functools.partial(self._observe_product, self._load_errors(unit))

    def _load_errors(self, unit: Unit) -> Parameters:
        """Returns the quantization errors, in the layout of the model's parameters."""
        read_tensor = self._model.checkpoint.read_tensor
        sources: Parameters = {}
        for group in self._unit_groups[unit]:
            with self._state.open_group(group) as file:
                for weight in group:
                    source = read_tensor(weight.source)
                    if weight.source not in sources:
                        sources[weight.source] = torch.zeros_like(source, dtype=torch.bfloat16)
                    values = self._client.dequantize(read_quantized(file, weight), dtype="f32")
                    error = values - weight.slice_source(source)
                    weight.slice_source(sources[weight.source]).copy_(error)

        def read_error(name: str) -> torch.Tensor:
            return sources.pop(name) if name in sources else torch.zeros_like(read_tensor(name))

        targets = self._model.loader.targets
        names = {targets[name] for name in sources if name in targets}
        errors = self._model.loader.load_parameters(names, read_error)
        return {name: error.to(self._model.device).contiguous() for name, error in errors.items()}

    def _observe_product(self, errors: Parameters, product: Product) -> None:
        if product.name not in errors or not product.outputs.requires_grad:
            return
        name, weight, inputs = product.name, product.weight, product.inputs.detach()
        offset = errors[name].storage_offset() + product.offset
        error = errors[name].as_strided(weight.shape, weight.stride(), offset)

        def add_terms(gradient: torch.Tensor) -> None:
            terms = (inputs @ error.float()).mul_(gradient)
            terms = terms.sum(-1) if self._has_row_feedback else terms
            self._sums[name] += terms.square_().sum().item()

        product.outputs.register_hook(add_terms)
