"""The activations that an Mlp call can compute, and their PyTorch equivalents."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

_QUICK_GELU_ALPHA = 1.702


@dataclass(frozen=True)
class Formula:
    """The arguments of `Client.mlp` that map the gate and up projections to the hidden values."""

    activation: str
    alpha: float | None = None
    up_offset: float | None = None
    limit: float | None = None
    interleaved: bool = False

    def get_arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    def split_gate_up(self, gate_up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.interleaved:
            return gate_up[..., ::2], gate_up[..., 1::2]
        gate, up = gate_up.chunk(2, -1)
        return gate, up

    def compute_hidden(self, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
        if gate is None:
            return self._activate(up)
        if self.limit is not None:
            up = up.clamp(-self.limit, self.limit)
        return self._activate(gate) * (up + (self.up_offset or 0))

    def _activate(self, x: torch.Tensor) -> torch.Tensor:
        if self.activation == "relu2":
            return x.relu().square()
        if self.activation == "silu":
            x = x if self.limit is None else x.clamp(max=self.limit)
            return x * torch.sigmoid(x * (self.alpha or 1))
        approximation = "tanh" if self.activation == "gelu_tanh" else "none"
        return torch.nn.functional.gelu(x, approximate=approximation)


def find_formula(
    module: torch.nn.Module, has_gate: bool, is_fused: bool, get_error: Callable[[Formula], float]
) -> Formula | None:
    """Returns the formula with the least error, or None if no error is below 1.

    Args:
        module: Its attributes provide the candidates for `alpha` and `limit`.
        is_fused: Whether one matrix has both the gate and the up projection.
        get_error: Returns a formula's deviation from `module`, in units of the tolerance.
    """
    activations = [
        *itertools.product(
            ["silu"],
            [None, _QUICK_GELU_ALPHA, *_find_constants(module, "alpha")],
            [None, 1.0] if has_gate else [None],
            [None, *_find_constants(module, "limit")],
        ),
        *((name, None, None, None) for name in ("gelu", "gelu_tanh", "relu2")),
    ]
    best_formula, best_error = None, 1.0
    for activation, interleaved in itertools.product(activations, {False, is_fused}):
        formula = Formula(*activation, interleaved)
        if (error := get_error(formula)) < best_error:
            best_formula, best_error = formula, error
    return best_formula


def _find_constants(module: torch.nn.Module, keyword: str) -> Iterable[float]:
    attributes = (item for submodule in module.modules() for item in vars(submodule).items())
    return {
        float(value)
        for name, value in attributes
        if keyword in name and isinstance(value, int | float) and 0 < value < math.inf
    }
