"""Makes a dense feed-forward module compute its RemoteLinear children in one Mlp call."""

import functools
import types
from typing import Any

import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from . import _operators
from ._layer import RemoteLinear
from ._mlp_detection import MlpStructure
from ._probing import has_forward_hooks
from ._remote_weights import MlpCall

_PLAIN_TYPES = types.NoneType, bool, int, float, str
_FUNCTION_TYPES = types.FunctionType, types.BuiltinFunctionType
# PyTorch's own attributes, such as `training`, and those that transformers and `fuse_mlp` set.
_IGNORED_ATTRIBUTES = {*dir(torch.nn.Module()), "_is_hf_initialized", "_fusion"}


class FusedMlp(torch.nn.Module):
    """A base class that `fuse_mlp` inserts before a module's own class, whose name it keeps."""

    _fusion: "Fusion | None" = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fusion = self._fusion
        if fusion is not None and len(args) == 1 and not kwargs:
            output = fusion.try_compute(self, args[0])
            if output is not None:
                return output
        return super().forward(*args, **kwargs)


class Fusion:
    """The Mlp call of one module, and the state of that module in which the call is valid."""

    def __init__(self, module: torch.nn.Module, structure: MlpStructure) -> None:
        self._is_valid_in_training = structure.is_same_in_training
        self._formula = structure.formula
        self._layers: dict[str, RemoteLinear] = {
            role: module._modules[name] for role, name in structure.child_names.items()
        }
        # None stands for `module`, to avoid a reference cycle.
        self._states = [
            (None if item is module else item, [*item._modules.items()], _list_attributes(item))
            for item in module.modules()
        ]
        self._width = self._layers["down"].out_features
        self.bind_banks()

    def bind_banks(self) -> None:
        """Prepares the call on the layers' current banks, if one call can address them."""
        weights = {role: layer._weights for role, layer in self._layers.items()}
        expected_counts = {role: [layer.out_features] for role, layer in self._layers.items()}
        self._is_joined = "gate" in weights and weights["gate"] is weights["up"]
        is_addressable = len({w.client for w in weights.values()}) == 1
        if self._is_joined:
            weights["gate_up"] = joined = weights.pop("gate")
            del weights["up"]
            expected_counts["gate_up"] = expected_counts["gate"] * 2
            has_padding = joined.bank.shape[0] != sum(joined.row_counts)
            is_addressable &= self._layers["gate"]._layer_index == 0 and not has_padding
        self.call: MlpCall | None = None
        if is_addressable and all(w.row_counts == expected_counts[r] for r, w in weights.items()):
            banks = {role: w.bank for role, w in weights.items()}
            self.call = MlpCall(weights["down"].client, self._formula, banks)
            self._handle = _operators.make_handle(self.call)

    def try_compute(self, module: torch.nn.Module, x: Any) -> torch.Tensor | None:
        """Returns None if `module` has changed, or autograd or a tracer must see each layer."""
        if self.call is None or not self._is_unchanged(module):
            return None
        if _global_forward_hooks or _global_forward_pre_hooks or not isinstance(x, torch.Tensor):
            return None
        biases = {
            f"{role}_bias": bias
            for role, layer in self._layers.items()
            if (bias := layer._parameters["bias"]) is not None
        }
        if _operators.needs_operator(x):
            if biases or not _operators.is_compiling_inference(x):
                return None
            output: torch.Tensor = _operators.mlp(x, self._handle, self._width, None, None)
            return output
        if biases:
            if torch.is_grad_enabled() and any(bias.requires_grad for bias in biases.values()):
                return None
            if self._is_joined and ("gate_bias" in biases) != ("up_bias" in biases):
                return None
            if self._is_joined and "gate_bias" in biases:
                biases["gate_up_bias"] = torch.cat([biases.pop("gate_bias"), biases.pop("up_bias")])
        return self.call.compute(x, **biases)

    def _is_unchanged(self, module: torch.nn.Module) -> bool:
        for descendant, children, attributes in self._states:
            item = module if descendant is None else descendant
            if descendant is not None and has_forward_hooks(descendant):
                return False
            if item.training and not self._is_valid_in_training:
                return False
            if len(item._modules) != len(children):
                return False
            for index, (name, child) in enumerate(item._modules.items()):
                if name != children[index][0] or child is not children[index][1]:
                    return False
            for name, expected in attributes:
                actual = getattr(item, name, ...)
                if type(actual) is not type(expected) or actual != expected:
                    return False
        return True


def _list_attributes(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """Lists the flags, numbers, strings and functions on which a forward pass may depend."""
    if isinstance(module, RemoteLinear):
        return []
    class_attributes = {
        name: value
        for base in reversed(type(module).__mro__)
        for name, value in vars(base).items()
        if not name.startswith("__")
    }
    return [
        (name, value)
        for name, value in (class_attributes | vars(module)).items()
        if name not in _IGNORED_ATTRIBUTES
        and isinstance(value, _PLAIN_TYPES + (_FUNCTION_TYPES if name in vars(module) else ()))
    ]


@functools.cache
def _make_fused_class(original: Any) -> Any:
    namespace = {"__module__": original.__module__, "__doc__": original.__doc__}
    return type(original.__name__, (FusedMlp, original), namespace)


def fuse_mlp(module: torch.nn.Module, structure: MlpStructure) -> bool:
    """Returns False, and changes nothing, unless one Mlp call can address all projections."""
    children = [module._modules[name] for name in structure.child_names.values()]
    if "forward" in vars(module) or any(type(child) is not RemoteLinear for child in children):
        return False
    fusion = Fusion(module, structure)
    if fusion.call is None:
        return False
    if not isinstance(module, FusedMlp):
        module.__class__ = _make_fused_class(module.__class__)
    module._fusion = fusion
    return True
