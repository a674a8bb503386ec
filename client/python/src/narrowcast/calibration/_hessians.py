"""Accumulates the Hessian of each weight: the sum of x x^T over the weight's inputs x."""

import contextlib
import re
import weakref
from collections.abc import Callable, Collection, Mapping

import torch

from .._client import Client
from .._error import Error
from .._operations.hessians import Hessian
from ._products import Product

_PANEL_COLS = 192
_MIN_UPDATE_ROWS = 256  # A smaller update of a Hessian is limited by memory bandwidth.
# With fewer tokens per column, the off-diagonal elements are mostly sampling noise.
_MIN_TOKENS_PER_COLUMN = 1 / 16
# The diagonal grows by this fraction for each column per token, which discounts that noise.
_SHRINKAGE = 2
_ATTENTION_MODULE = re.compile(r"(attn|attention)\.")
_OUTPUT_PROJECTION = re.compile(r"\.(o_proj|out_proj|c_proj|proj|dense|wo)\.weight$")


class InputStatistics:
    """The statistics of one input. It keeps the tokens while they are smaller than the Hessian.

    `gradient_norms` has the relative importance of each token that will be added, in order.
    """

    def __init__(self, cols: int, gradient_norms: torch.Tensor | None = None) -> None:
        self.cols = cols
        self.token_count = 0
        self.max_magnitude = torch.zeros(())
        self.gradient_norms = gradient_norms
        self._shrinkage_target = torch.zeros(())
        self._pending: list[torch.Tensor] = []
        self._lower_triangle: torch.Tensor | None = None
        self._get_result: Callable[[], torch.Tensor | None] = lambda: None

    @property
    def is_singular(self) -> bool:
        """Whether the Hessian needs its shrinkage to have full rank."""
        return self.token_count < self.cols

    def add_tokens(self, inputs: torch.Tensor, is_attention_input: bool = False) -> None:
        """Adds `inputs`, of shape [..., cols]."""
        rows = inputs.detach().reshape(-1, self.cols).to(torch.float32, copy=True)
        if not len(rows):
            return
        lowest, highest = rows.aminmax()
        self.max_magnitude = self.max_magnitude.maximum(highest.maximum(-lowest))
        window_length = inputs.shape[1] if inputs.ndim == 3 else 1
        # The first token is the attention sink: most later tokens read its key and value.
        sink_weight: float = 1 + window_length // 2 if is_attention_input else 1
        if self.gradient_norms is not None:
            # A token's weight is the geometric mean of its squared norm and its usual weight.
            rows *= self.gradient_norms[self.token_count :][: len(rows), None].to(rows).sqrt()
            sink_weight **= 0.5
        if sink_weight != 1:
            rows[::window_length] *= sink_weight**0.5
        # The sink's inputs are huge and nearly constant, so they need no shrinkage.
        others = rows.view(-1, window_length, self.cols)[:, min(window_length - 1, 1) :]
        self._shrinkage_target = self._shrinkage_target + others.square().sum((0, 1))
        self.token_count += len(rows)
        self._pending.append(rows)
        max_rows = self.cols // 2 if self._lower_triangle is None else 0
        if sum(map(len, self._pending)) >= max(max_rows, _MIN_UPDATE_ROWS):
            self._lower_triangle, self._pending = self._add_pending(self._lower_triangle), []

    def compute_hessian(self) -> torch.Tensor:
        """Returns f32 [cols, cols] on the CPU, or only the diagonal if there are few tokens.

        No tokens can be added afterwards. Calls share the result while a caller holds it.
        """
        if (result := self._get_result()) is not None:
            return result
        if self.token_count < self.cols * _MIN_TOKENS_PER_COLUMN:
            return torch.cat(self._pending).square_().sum(0).cpu()
        shrinkage = self._shrinkage_target * _SHRINKAGE * self.cols / self.token_count
        # Keeping each rare expert's matrix would multiply the memory of its tokens.
        hessian = self._add_pending(self._lower_triangle)
        if self._lower_triangle is not None:
            self._pending, self._shrinkage_target = [], torch.zeros(())
        hessian.diagonal().add_(shrinkage)
        for start in range(0, self.cols, _PANEL_COLS):
            end = start + _PANEL_COLS
            corner = hessian[start:end, start:end]
            corner.copy_(corner.tril() + corner.tril(-1).T)
            hessian[:start, start:end] = hessian[start:end, :start].T
        result = hessian.cpu()
        self._get_result = weakref.ref(result)
        return result

    def _add_pending(self, matrix: torch.Tensor | None) -> torch.Tensor:
        """Updates only the lower triangle, in place, which halves the cost."""
        if matrix is None:
            matrix = self._pending[0].new_zeros(self.cols, self.cols)
        if self._pending:
            rows = self._pending[0] if len(self._pending) == 1 else torch.cat(self._pending)
            for start in range(0, self.cols, _PANEL_COLS):
                end = start + _PANEL_COLS
                matrix[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end])
        return matrix


# A parameter's name, and the index of the expert if the parameter is a stack.
WeightKey = tuple[str, int | None]


class HessianCollector:
    """An observer of products. Weights that read and weight a tensor alike share statistics."""

    def __init__(
        self, names: Collection[str], gradient_norms: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        self.statistics: dict[WeightKey, InputStatistics] = {}
        self._names, self._gradient_norms = names, gradient_norms or {}
        self._previous: tuple[torch.Tensor, bool, InputStatistics] | None = None

    def __call__(self, product: Product) -> None:
        if product.name not in self._names:
            return
        if product.weight.ndim == 2:
            self._add_inputs((product.name, product.expert), product.inputs)
        elif product.inputs.ndim == 3 and len(product.inputs) == len(product.weight):
            # A batched product gives each expert zeros for the tokens that it was not routed.
            for expert, inputs in enumerate(product.inputs):
                self._add_inputs((product.name, expert), inputs[inputs.any(-1)])

    def _add_inputs(self, key: WeightKey, inputs: torch.Tensor) -> None:
        if not inputs.numel():
            return
        name = key[0]
        is_attention = bool(_ATTENTION_MODULE.search(name) and not _OUTPUT_PROJECTION.search(name))
        norms = self._gradient_norms.get(name)
        if self._previous and self._previous[0] is inputs and self._previous[1] == is_attention:
            shared = self._previous[2]
            if shared.gradient_norms is norms and self.statistics.setdefault(key, shared) is shared:
                return
        if key not in self.statistics:
            self.statistics[key] = InputStatistics(inputs.shape[-1], norms)
        statistics = self.statistics[key]
        statistics.add_tokens(inputs, is_attention)
        self._previous = inputs, is_attention, statistics


def try_drop_hessian(client: Client, hessian: Hessian) -> None:
    with contextlib.suppress(Error):  # The server may have evicted it.
        client.drop(hessian)
