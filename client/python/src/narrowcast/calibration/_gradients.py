"""Records the gradient of each linear layer's output, which `--gradients` weights errors by."""

import functools
from collections import Counter
from collections.abc import Sequence

import torch

from ._backward import run_backward_pass, select_window_indices, split_batches
from ._converter import FOUR_BIT_FORMATS, FusedGroup, PlannedWeight
from ._products import Product
from ._progress import show_progress
from ._state import State
from ._streamed_model import StreamedModel

# Every token's norm is stored. Its direction takes a byte per row, so only this many are stored.
_MAX_DIRECTION_TOKENS = 8192
_DIRECTION_DTYPE = torch.float8_e4m3fn
_DIRECTION_NORM = torch.finfo(_DIRECTION_DTYPE).max


class OutputGradients:
    """The gradients of the matrices that multiply every token once, which excludes routed experts.

    The constructor runs the backward passes whose results `state` lacks.
    """

    def __init__(
        self,
        model: StreamedModel,
        windows: torch.Tensor,
        state: State,
        groups: Sequence[FusedGroup],
    ) -> None:
        self._model, self._state = model, state
        # The windows whose directions are stored.
        is_selected = torch.zeros(len(windows), dtype=torch.bool)
        is_selected[select_window_indices(windows, _MAX_DIRECTION_TOKENS)] = True
        batches = split_batches(windows)
        self._selections = is_selected.split([len(batch) for batch in batches])
        weights = [weight for group in groups for weight in group if self._get_name(weight)]
        self._names = set(map(self._get_name, weights))
        self._four_bit_names = {self._get_name(w) for w in weights if w.format in FOUR_BIT_FORMATS}
        with show_progress("computing gradients", len(batches)) as progress:
            for index, batch in enumerate(batches):
                if not self._names:
                    break
                record = functools.partial(self._record_batch, index, batch)
                self._names &= set(state.load_or_compute(f"gradients-{index}", record))
                progress.update()

    def read_token_norms(self, group: FusedGroup) -> dict[str, torch.Tensor]:
        """Returns, by parameter, each token's gradient norm over the group, with a mean of 1."""
        names = sorted(set(map(self._get_name, group)) & self._names)
        if not names:
            return {}
        norms = torch.stack([self._read_norms(name) for name in names]).norm(dim=0)
        norms /= norms.mean()
        return dict.fromkeys(names, norms) if norms.isfinite().all() else {}

    def has_weight(self, weight: PlannedWeight) -> bool:
        return self._get_name(weight) in self._names

    def read_gradients(self, weight: PlannedWeight, rows: range) -> torch.Tensor:
        """Returns f32 `[tokens, len(rows)]` of a 4-bit weight, for the selected windows."""
        name, first_row = self._get_name(weight), weight.first_row
        parts = []
        for index, is_selected in enumerate(self._selections):
            with self._state.open_tensors(f"{name}-{index}") as file:
                norms = file.get_tensor("norms")[is_selected].reshape(-1, 1)
                directions = file.get_tensor("directions")
                part = directions[:, first_row + rows.start : first_row + rows.stop].float()
                parts.append(part.mul_(norms / _DIRECTION_NORM))
        return torch.cat(parts)

    def _get_name(self, weight: PlannedWeight) -> str:
        """Returns the parameter whose outputs are the rows of the weight's source, or ""."""
        loader = self._model.loader
        is_matrix = len(weight.shape) == 2 and weight.expert is None
        return (
            loader.targets[weight.source] if is_matrix and loader.is_copied(weight.source) else ""
        )

    def _read_norms(self, name: str) -> torch.Tensor:
        parts = []
        for index in range(len(self._selections)):
            with self._state.open_tensors(f"{name}-{index}") as file:
                parts.append(file.get_tensor("norms"))
        return torch.cat(parts).flatten()

    def _record_batch(self, index: int, batch: torch.Tensor) -> list[str]:
        """Returns the parameters that have one gradient for each token."""
        product_counts: Counter[str] = Counter()
        written_names = []

        def write_gradient(name: str, gradient: torch.Tensor) -> None:
            gradient = gradient.reshape(*batch.shape, -1)
            norms = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True)
            if not norms.isfinite().all():
                return
            is_selected = self._selections[index] & (name in self._four_bit_names)
            directions = gradient[is_selected].mul_(_DIRECTION_NORM / norms[is_selected])
            directions = directions.nan_to_num_(0, 0, 0).flatten(0, 1).to(_DIRECTION_DTYPE)
            tensors = {"norms": norms[..., 0].cpu(), "directions": directions.cpu()}
            self._state.write_tensors(f"{name}-{index}", tensors)
            written_names.append(name)

        def observe(product: Product) -> None:
            name, outputs = product.name, product.outputs
            product_counts[name] += 1
            is_whole = product.weight.numel() == self._model.model.get_parameter(name).numel()
            has_all_tokens = outputs.numel() == batch.numel() * outputs.shape[-1]
            if name in self._names and is_whole and has_all_tokens and outputs.requires_grad:
                outputs.register_hook(functools.partial(write_gradient, name))

        run_backward_pass(self._model, batch, index, lambda _: observe, self._state.directory)
        return sorted(name for name in written_names if product_counts[name] == 1)
