"""Collects the input statistics with which `offload` quantizes a model's weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._error import make_invalid_argument
from ..calibration._hessians import HessianCollector, InputStatistics
from ..calibration._products import ProductMode


class Calibration:
    """Runs `model` on `batches` in evaluation mode, and observes the inputs of `weights`."""

    def __init__(
        self, model: torch.nn.Module, batches: Iterable[Any], weights: Mapping[str, torch.Tensor]
    ) -> None:
        if isinstance(batches, torch.Tensor | Mapping | str):
            raise make_invalid_argument(
                f"calibration must be a sequence of batches, got one {type(batches).__name__}; "
                "pass [batch], where a batch is the model's argument or its keyword arguments"
            )
        collector = HessianCollector(weights)
        modes = {module: module.training for module in model.modules()}
        configs: list[Any] = [getattr(module, "config", None) for module in modes]
        implementations = [
            (config, config._experts_implementation_internal)
            for config in configs
            if hasattr(config, "_experts_implementation_internal")
        ]
        try:
            model.eval()
            for config, _ in implementations:  # Only this one multiplies each expert separately.
                config._experts_implementation_internal = "eager"
            with torch.no_grad(), ProductMode(weights, collector, upcast=False):
                for batch in batches:
                    model(**batch) if isinstance(batch, Mapping) else model(batch)
        finally:
            for config, implementation in implementations:
                config._experts_implementation_internal = implementation
            for module, is_training in modes.items():
                module.training = is_training
        if not collector.statistics:
            raise make_invalid_argument("calibration reached no selected layer; pass some batches")
        self._statistics = collector.statistics

    def take_statistics(self, name: str, expert: int | None = None) -> InputStatistics | None:
        """Returns the statistics of a weight once, or None if no token reached that weight."""
        return self._statistics.pop((name, expert), None)
