"""A transformers model that holds the weights of only one unit at a time.

A unit is a decoder layer, an embedding or the head.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights

from ._checkpoint import Checkpoint
from ._models import get_model_class
from ._parameter_loader import ParameterLoader
from ._products import Observer, ProductMode

Parameters = dict[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Unit:
    name: str
    module: torch.nn.Module
    forward: Callable[..., Any]  # The module's original method.
    is_layer: bool

    def list_parameter_names(self) -> list[str]:
        return [name for name, _ in self.module.named_parameters(self.name, remove_duplicate=False)]


def run_unit(
    unit: Unit, parameters: Parameters, observe: Observer | None, *args: Any, **kwargs: Any
) -> Any:
    """Calls a loaded unit in f32, and passes its products to `observe`."""
    with ProductMode(parameters, observe, upcast=True):
        return unit.forward(*args, **kwargs)


class StreamedModel:
    """Computes in f32. `model` can be called only within `intercept_units`."""

    def __init__(self, checkpoint: Checkpoint, config: Any, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        with init_empty_weights(include_buffers=False):
            self.model = get_model_class(config)._from_config(
                config, dtype=torch.float32, experts_implementation="eager"
            )
        self.loader = ParameterLoader(self.model, checkpoint.shards)
        self.units = list(self._find_units(self.model.eval(), ""))
        streamed = {name for unit in self.units for name in unit.list_parameter_names()}
        names = [name for name, _ in self.model.named_parameters(remove_duplicate=False)]
        self._unload_parameters(names)
        self.model.to(device)
        buffers = dict(self.model.named_buffers())
        for name, value in self.loader.load_parameters(buffers, checkpoint.read_tensor).items():
            buffers[name].copy_(value)
        self._load_parameters([name for name in names if name not in streamed], lambda *_: True)

    @contextmanager
    def intercept_units(self, handle_call: Callable[..., Any]) -> Iterator[None]:
        """Replaces each call of a unit by `handle_call(unit, *args, **kwargs)`."""
        for unit in self.units:
            vars(unit.module)["forward"] = functools.partial(handle_call, unit)
        try:
            yield
        finally:
            for unit in self.units:
                del vars(unit.module)["forward"]

    @contextmanager
    def load_unit(self, unit: Unit, upcast_all: bool = False) -> Iterator[Parameters]:
        """Embeddings, heads and expert stacks keep their dtype, unless `upcast_all` is set."""

        def should_upcast(name: str, value: torch.Tensor) -> bool:
            is_large = "expert" in name and value.ndim == 3 if unit.is_layer else value.ndim == 2
            return upcast_all or not is_large

        names = unit.list_parameter_names()
        parameters = self._load_parameters(names, should_upcast)
        try:
            yield parameters
        finally:
            parameters.clear()
            self._unload_parameters(names)

    def _find_units(self, module: torch.nn.Module, prefix: str) -> Iterator[Unit]:
        for name, child in module.named_children():
            is_layer = isinstance(module, torch.nn.ModuleList)
            if is_layer or isinstance(child, torch.nn.Embedding | torch.nn.Linear):
                yield Unit(prefix + name, child, child.forward, is_layer)
            else:
                yield from self._find_units(child, f"{prefix}{name}.")

    def _load_parameters(
        self, names: list[str], should_upcast: Callable[[str, torch.Tensor], bool]
    ) -> Parameters:
        values = self.loader.load_parameters(names, self.checkpoint.read_tensor)
        parameters = {}
        for name in names:
            value, shape = values.pop(name, None), self.model.get_parameter(name).shape
            if value is None or value.shape != shape:
                found = "none" if value is None else list(value.shape)
                raise ValueError(
                    f"the config of {self.checkpoint.directory} needs {name} of shape "
                    f"{list(shape)}, but the checkpoint has {found}"
                )
            is_upcast = value.is_floating_point() and should_upcast(name, value)
            value = value.to(self.device, torch.float32 if is_upcast else value.dtype)
            parameters[name] = self._set_parameter(name, value.contiguous())
        return parameters

    def _unload_parameters(self, names: list[str]) -> None:
        """Leaves the shape, dtype and device readable. Any use of the values gives NaN."""
        placeholder = torch.full((), torch.nan, device=self.device)
        for name in names:
            self._set_parameter(name, placeholder.expand(self.model.get_parameter(name).shape))

    def _set_parameter(self, name: str, value: torch.Tensor) -> torch.Tensor:
        module_name, _, attribute = name.rpartition(".")
        parameter = torch.nn.Parameter(value, requires_grad=False)
        setattr(self.model.get_submodule(module_name), attribute, parameter)
        return parameter
