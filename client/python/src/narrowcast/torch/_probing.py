"""Runs a module's forward pass on test inputs, without changing the module."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import torch

_SEQUENCE_TYPES = list, collections.deque


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def copy_structure(module: torch.nn.Module) -> torch.nn.Module:
    """Returns a copy without hooks, which shares no container with `module` or its children.

    Parameters, buffers and attributes of other types, such as a config, are shared.
    """
    clone = copy.copy(module)
    copies: dict[int, Any] = {}
    for name, value in vars(module).items():
        if name not in ("_parameters", "_buffers", "_modules"):
            vars(clone)[name] = _copy_containers(value, copies)
    clone._parameters, clone._buffers = dict(module._parameters), dict(module._buffers)
    clone._forward_hooks = collections.OrderedDict()
    clone._forward_pre_hooks = collections.OrderedDict()
    clone.__dict__.pop("forward", None)
    clone._modules = {
        name: None if child is None else copy_structure(child)
        for name, child in module._modules.items()
    }
    return clone


def _copy_containers(value: Any, copies: dict[int, Any]) -> Any:
    """Copies nested containers and their plain tensors. `copies` is keyed by the original's id."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is tuple:
        return tuple(_copy_containers(item, copies) for item in value)
    if type(value) is torch.Tensor:
        with torch.inference_mode(False):  # An inference tensor has no version counter.
            return copies.setdefault(id(value), value.detach().clone())
    if not isinstance(value, (*_SEQUENCE_TYPES, dict, set)):
        return value
    result: Any = copy.copy(value)
    copies[id(value)] = result
    if not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (item_copy := _copy_containers(item, copies)) is not item:
                result[key] = item_copy
    return result


def snapshot_attributes(modules: Iterable[torch.nn.Module]) -> list[tuple[int, int, Any]]:
    """Returns a value that differs after an attribute has been added, rebound or mutated.

    Each entry is an object's id, its length or version, and the object, which keeps the id unique.
    """
    entries, visited_ids = [], set()
    pending: list[Any] = [vars(module) for module in modules]
    while pending:
        value, version = pending.pop(), 0
        if isinstance(value, (*_SEQUENCE_TYPES, dict, set, tuple)):
            version = len(value)
            if id(value) not in visited_ids:
                visited_ids.add(id(value))
                pending += [*value, *value.values()] if isinstance(value, dict) else value
        elif type(value) is torch.Tensor and not value.is_inference():
            version = value._version
        entries.append((id(value), version, value))
    return entries


def try_forward(module: torch.nn.Module, *inputs: torch.Tensor) -> torch.Tensor | None:
    """Returns None if the forward pass raises or returns anything but a tensor."""
    with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        try:
            output = module.forward(*inputs)
        except Exception:
            return None
    return output if isinstance(output, torch.Tensor) else None


class InputGenerator:
    """Generates seeded f32 tensors, and leaves the global random state unchanged."""

    def __init__(self) -> None:
        self._options: dict[str, Any] = {
            "generator": torch.Generator().manual_seed(0),
            "dtype": torch.float32,
            "device": "cpu",
        }

    def make_integers(self, shape: tuple[int, ...], low: int, high: int) -> torch.Tensor:
        return torch.randint(low, high + 1, shape, **self._options)

    def make_magnitudes(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Returns powers of two, from an activation's curved range to beyond any clamp."""
        return 2 ** self.make_integers(shape, -1, 10)

    def make_values(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, **self._options) * self.make_magnitudes(shape)
