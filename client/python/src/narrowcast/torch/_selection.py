"""Selects the modules to offload, with the table that `narrowcast quantize` embeds."""

import collections
import fnmatch
import importlib.resources
import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._error import make_invalid_argument
from ._expert_detection import is_experts_module
from ._layer import RemoteLinear
from ._probing import has_forward_hooks

Layers = dict[str, torch.nn.Linear]

_TABLE = json.loads(importlib.resources.files(__package__).joinpath("selection.json").read_bytes())
# The attributes under which PEFT and torch.compile hold the module that they wrap.
_WRAPPER_ATTRIBUTES = "base_layer", "original_module", "_orig_mod"
EXCLUDED, NOT_INCLUDED = "excluded", "not included"
_HEAD_HINT = "pass head=True to move it"


def get_default_rule(format: str) -> str | None:
    """Returns the converter's rule for a canonical format name, or None for the format's own."""
    rule: str | None = _TABLE["default_rules"].get(format)
    return rule


def get_fused_group(checkpoint_name: str) -> str:
    """Returns a key shared by the layers that have one global scale in a checkpoint."""
    parent, _, leaf = checkpoint_name.rpartition(".")
    leaves = next((leaves for leaves in _TABLE["fused_layers"] if leaf in leaves), None)
    return checkpoint_name if leaves is None else f"{parent}/{leaves[0]}"


def get_base_model(model: torch.nn.Module) -> Any:
    """Returns the model inside the wrappers of torch.compile and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return getattr(model, "get_base_model", lambda: model)()


def get_checkpoint_names(model: torch.nn.Module) -> dict[str, str]:
    """Maps each module's name to its name in a checkpoint, which omits wrapper modules."""
    base_model = get_base_model(model)
    modules = dict(model.named_modules())
    prefix = next((f"{name}." for name, module in modules.items() if module is base_model), "")
    return {
        name: ".".join(
            part
            for part in f"{name}.".removeprefix(prefix).split(".")[:-1]
            if part not in _WRAPPER_ATTRIBUTES
        )
        for name in modules
    }


class LayerSelector:
    """Applies the converter's rules and patterns to the linear layers and experts of one model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.checkpoint_names = get_checkpoint_names(model)
        self._layers = {
            name: module
            for name, module in model.named_modules()
            if name
            and not isinstance(module, RemoteLinear)
            and (isinstance(module, torch.nn.Linear) or is_experts_module(name, module))
        }
        tensors = [
            (name, module_name, tensor)
            for module_name, module in model.named_modules()
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
        ]
        self._tensor_names = {
            f"{self.checkpoint_names[module_name]}.{name}" for name, module_name, _ in tensors
        }
        self._owner_counts = collections.Counter(id(tensor) for *_, tensor in tensors)
        self._has_numbered_layers = any(map(_has_layer_index, self._tensor_names))
        self._output_layer = getattr(model, "get_output_embeddings", lambda: None)()
        self._adapters = _find_adapter_modules(model)

    def select_layers(
        self, include: Sequence[str], exclude: Sequence[str], head: bool, uses_table: bool
    ) -> tuple[dict[str, torch.nn.Module], dict[str, str]]:
        """Returns the selected layers, and the reason for each of the others.

        Without `uses_table`, the caller restricts the result to a checkpoint's own selection.
        """
        defaults = {name: self._get_default_reason(name, head, uses_table) for name in self._layers}
        reasons = {name: r or (NOT_INCLUDED if include else "") for name, r in defaults.items()}
        for pattern in include:
            matches = self._find_matches("include", pattern, self._layers)
            default_matches = [name for name in matches if not defaults[name]]
            reasons |= dict.fromkeys(default_matches or matches, "")
        for name, layer in self._layers.items():
            reasons[name] = self._get_unsupported_reason(name, layer) or reasons[name]
        owners = {name: name for name in self.checkpoint_names}
        for name, layer in self._layers.items():  # To exclude one stack is to exclude its module.
            if not isinstance(layer, torch.nn.Linear):
                owners |= {f"{name}.{key}": name for key in layer._parameters}
        for pattern in exclude:
            # Generic scripts exclude lm_head even for models without one, so it always matches.
            matches = self._find_matches("exclude", pattern, ["lm_head", *owners])
            reasons |= {owners[name]: EXCLUDED for name in matches if owners.get(name) in reasons}
        layers = {name: layer for name, layer in self._layers.items() if not reasons[name]}
        return layers, {name: reason for name, reason in reasons.items() if reason}

    def _find_matches(self, parameter: str, pattern: str, names: Iterable[str]) -> list[str]:
        """Matches as `narrowcast quantize` matches each module's weight, under either name."""
        matches = [
            name
            for name in names
            if any(
                fnmatch.fnmatchcase(f".{alias}.weight.", f"*.{pattern}.*")
                for alias in (name, self.checkpoint_names.get(name, name))
            )
        ]
        if not matches:
            raise make_invalid_argument(
                f"{parameter} {pattern!r} matches no module; use a shell pattern such as "
                "'*.mlp.*', on the names of linear layers or experts from model.named_modules()"
            )
        return matches

    def _get_unsupported_reason(self, name: str, layer: torch.nn.Module) -> str:
        """Returns why no option can move `layer`, or "" if it can be moved."""
        if layer in self._adapters:
            return "it is part of an adapter, which stays trainable"
        is_linear = isinstance(layer, torch.nn.Linear)
        if is_linear and type(layer) is not torch.nn.Linear:
            return f"{type(layer).__name__} is a subclass of Linear and may differ from it"
        if any(map(has_forward_hooks, layer.modules())):
            return "it has hooks; add them after offload"
        if not is_linear:
            return "an adapter changes its weights" if name.endswith(".base_layer") else ""
        if extra_names := sorted(layer._parameters.keys() - {"weight", "bias"}):
            return f"it has the parameter {extra_names[0]}, which a RemoteLinear would drop"
        return ""

    def _get_default_reason(self, name: str, head: bool, uses_table: bool) -> str:
        layer, checkpoint_name = self._layers[name], self.checkpoint_names[name]
        for rule in _TABLE["skip_rules"] if uses_table else ():
            is_head_rule = rule.get("is_head", False)
            if "expert_stack" in rule.get("traits", ()) and not isinstance(layer, torch.nn.Linear):
                return ""
            if not (head and is_head_rule) and self._matches_rule(rule, checkpoint_name):
                hint = _HEAD_HINT if is_head_rule else "name it in include to move it"
                return f"{rule['reason']} ({hint})"
        is_head = layer is self._output_layer or checkpoint_name.rpartition(".")[2] == "lm_head"
        is_tied = self._owner_counts[id(getattr(layer, "weight", None))] > 1
        if not head and (is_head or is_tied):
            return f"it is the head, or has tied weights ({_HEAD_HINT})"
        return ""

    def _matches_rule(self, rule: dict[str, Any], checkpoint_name: str) -> bool:
        """A Linear's weight is a matrix named `weight`, so only one of the traits can apply."""
        parent, _, leaf = checkpoint_name.rpartition(".")
        is_outside = self._has_numbered_layers and not _has_layer_index(checkpoint_name)
        parts = checkpoint_name.split(".")
        return (
            any(fnmatch.fnmatchcase(leaf, pattern) for pattern in rule.get("leaves", ()))
            or any(fnmatch.fnmatchcase(p, glob) for glob in rule.get("parts", ()) for p in parts)
            or (is_outside and "outside_numbered_layers" in rule.get("traits", ()))
        ) and all(f"{parent}.{name}" in self._tensor_names for name in rule.get("siblings", ()))


def explain_local_parameters(model: torch.nn.Module, skipped: dict[str, str]) -> dict[str, str]:
    """Returns why each parameter of an offloaded model is local."""
    reasons = {}
    for name, parameter in model.named_parameters():
        module_name = name.rpartition(".")[0]
        module = model.get_submodule(module_name)
        if module_name in skipped:
            reasons[name] = skipped[module_name]
        elif parameter.dim() < 2:
            reasons[name] = "it is a vector, such as a norm or a bias"
        elif isinstance(module, torch.nn.Embedding):
            reasons[name] = "it is an embedding"
        else:
            reasons[name] = f"{type(module).__name__} is neither a Linear nor a module of experts"
    return reasons


def _has_layer_index(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def _find_adapter_modules(model: torch.nn.Module) -> set[torch.nn.Module]:
    """Returns the modules that PEFT trains, which each wrapper lists in `adapter_layer_names`."""
    return {
        module
        for wrapper in model.modules()
        for name, child in wrapper.named_children()
        if name in getattr(wrapper, "adapter_layer_names", ())
        for module in child.modules()
    }
