"""Moves a model's linear layers and experts to a server."""

import collections
import contextlib
import hashlib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._client import Client
from .._error import Error, make_invalid_argument
from ._expert_detection import ExpertsDetector, ExpertsStructure
from ._experts import RemoteExperts
from ._fused_mlp import fuse_mlp
from ._layer import RemoteLinear
from ._mlp_detection import MlpStructure, detect_mlp
from ._quantizing_source import QuantizingSource
from ._selection import Layers, LayerSelector, explain_local_parameters, get_fused_group
from ._served_source import ServedSource
from ._version_guard import VersionGuard

_Source = ServedSource | QuantizingSource
_Replacements = dict[torch.nn.Module, torch.nn.Module]


@dataclass(frozen=True)
class Offloaded:
    """The result of `offload`.

    Attributes:
        moved: The names of the modules that are now RemoteLinear or RemoteExperts.
        skipped: The reason for each linear layer or experts module that was not replaced.
        fused: The names of the dense feed-forward modules that now make one call.
        local: The reason for each parameter that is still in this process, of any kind.
        fallbacks: With calibration, the reason for each weight that had no usable full Hessian.
    """

    moved: list[str]
    skipped: dict[str, str]
    fused: list[str] = field(default_factory=list)
    local: dict[str, str] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)


def offload(
    model: torch.nn.Module,
    client: Client,
    format: str | None = None,
    *,
    block: tuple[int, int] | None = None,
    rule: str | None = None,
    calibration: Iterable[Any] | None = None,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    head: bool = False,
    join: bool = True,
    prefix: str = "",
    spread: bool = False,
    _guard: VersionGuard | None = None,
) -> Offloaded:
    """Moves the linear layers and experts of `model` to a server, or fails and changes nothing.

    By default, the layers and their weights are those of `narrowcast quantize --allow-unportable`.

    Args:
        format: The format to quantize the model's weights to, with `block` and `rule`. With None,
            each layer uses its tensor in the server's --weights and ignores its local weight.
        calibration: Batches on which to minimize each layer's output error, instead of a `rule`.
            A batch is the model's one argument, or a mapping of its keyword arguments.
        include: Shell patterns of the only layers to move. A pattern that matches only layers that
            are skipped by default overrides that default.
        exclude: Shell patterns of layers to skip. Each matches consecutive components of a name.
        head: Also moves heads, layers outside the numbered layers, and those with tied weights.
        join: Fuses siblings such as q, k and v into one bank, to save round trips.
        prefix: The PREFIX of the server's `--weights PREFIX=PATH`.
        spread: Gives each numbered layer its own affinity, so that a proxy spreads the layers over
            its replicas. Otherwise the model is on one replica.
    """
    if format is None and any(option is not None for option in (block, rule, calibration)):
        message = "block, rule and calibration apply only to quantization; pass a format"
        raise make_invalid_argument(message)
    if format is not None and prefix:
        raise make_invalid_argument("prefix applies only to served weights; pass no format")
    include, exclude = ([p] if isinstance(p, str) else list(p) for p in (include, exclude))
    selector = LayerSelector(model)
    modules, skipped = selector.select_layers(include, exclude, head, uses_table=format is not None)
    names = selector.checkpoint_names
    source: _Source
    if format is None:
        source = ServedSource(model, client, prefix)
    else:
        source = QuantizingSource(client, format, block, rule, calibration is not None)
    layers, experts = _find_supported_modules(modules, source, skipped)
    moved = [name for name in modules if name not in skipped]
    if not moved:
        name, reason = next(iter(skipped.items()), ("it", "has no torch.nn.Linear inside"))
        raise make_invalid_argument(f"no layer of the model can be moved; {name}: {reason}")
    fallbacks: dict[str, str] = {}
    if calibration is not None and isinstance(source, QuantizingSource):
        source.calibrate(model, calibration, {name: modules[name] for name in moved})
        fallbacks = source.fallbacks  # Quantization fills it.

    shapes = [(names[name], [p.shape[:] for p in modules[name].parameters()]) for name in moved]
    digest = hashlib.sha256(repr((format, prefix, shapes)).encode()).hexdigest()[:16]

    def get_affinity(name: str) -> str:
        layer_index = re.search(r"(?:^|\.)(\d+)(?:\.|$)", names[name]) if spread else None
        return f"model-{digest}" + (f"-{layer_index[1]}" if layer_index else "")

    if _guard is not None:
        for affinity in dict.fromkeys(map(get_affinity, moved)):
            _guard.add_replica(client, affinity, prefix)

    parent_names = dict.fromkeys(name.rpartition(".")[0] for name in layers)
    mlps = {name: mlp for name in parent_names if (mlp := detect_mlp(model.get_submodule(name)))}
    separate_names = _find_unjoinable_layers(layers, mlps, source) if join else set(layers)
    replacements: _Replacements = {}
    for siblings in _group_layers(layers, lambda name, _: get_fused_group(names[name])):
        with _prefix_errors(siblings):
            affinity = get_affinity(next(iter(siblings)))
            replacements |= _make_remote_layers(siblings, separate_names, source, affinity)
    for name, structure in experts.items():
        with _prefix_errors([name]):
            stacks = source.make_stacks(name, modules[name], structure, get_affinity(name))
            replacements[modules[name]] = RemoteExperts(modules[name], structure, stacks)

    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, replacements[module].train(module.training))
    fused = [name for name, mlp in mlps.items() if fuse_mlp(model.get_submodule(name), mlp)]
    _remove_quantization_config(model)
    local = explain_local_parameters(model, skipped)
    return Offloaded(moved, skipped, fused, local, fallbacks)


def _find_supported_modules(
    modules: dict[str, torch.nn.Module], source: _Source, skipped: dict[str, str]
) -> tuple[Layers, dict[str, ExpertsStructure]]:
    """Returns the layers and experts that `source` provides, and adds the others to `skipped`."""
    layers, experts, detector = {}, {}, ExpertsDetector()
    for name, module in modules.items():
        if isinstance(module, torch.nn.Linear):
            if not (reason := source.get_unsupported_reason(name, module)):
                layers[name] = module
        elif isinstance(structure := detector.detect_experts(module), str):
            reason = structure
        elif not (reason := source.get_unsupported_experts_reason(name, module, structure)):
            experts[name] = structure
        if reason:
            skipped[name] = reason
    return layers, experts


def _find_unjoinable_layers(
    layers: Layers, mlps: dict[str, MlpStructure], source: _Source
) -> set[str]:
    """Returns the gate and up projections that an Mlp call could not address in a joined bank."""
    result, order = set(), {name: index for index, name in enumerate(layers)}
    for parent, mlp in mlps.items():
        gate, up = (f"{parent}.{mlp.child_names.get(role)}".lstrip(".") for role in ("gate", "up"))
        if gate in layers and up in layers:
            has_padding = layers[gate].out_features % source.get_block_rows(gate) != 0
            if has_padding or order[gate] > order[up]:
                result |= {gate, up}
    return result


def _make_remote_layers(
    siblings: Layers, separate_names: set[str], source: _Source, affinity: str
) -> _Replacements:
    bank_groups = _group_layers(
        siblings,
        lambda name, m: name if name in separate_names else (m.in_features, m.bias is None),
    )
    banks = source.make_weights(bank_groups, affinity)
    slots = [(weights, i) for weights in banks for i in range(len(weights.row_counts))]
    ordered_layers = [layer for group in bank_groups for layer in group.values()]
    replacements: _Replacements = {}
    for layer, (weights, layer_index) in zip(ordered_layers, slots, strict=True):
        remote_layer = RemoteLinear(weights.client, weights, layer.bias, _layer_index=layer_index)
        remote_layer._register_dtype_probe(layer.weight)
        replacements[layer] = remote_layer
    return replacements


@contextlib.contextmanager
def _prefix_errors(module_names: Iterable[str]) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(error.code, f"{', '.join(module_names)}: {error.message}") from error


def _group_layers(
    layers: Layers, get_key: Callable[[str, torch.nn.Linear], Hashable]
) -> list[Layers]:
    groups: dict[Hashable, Layers] = collections.defaultdict(dict)
    for name, layer in layers.items():
        groups[get_key(name, layer)][name] = layer
    return list(groups.values())


def _remove_quantization_config(model: torch.nn.Module) -> None:
    """Makes a transformers config describe the state dict, whose weights are now dense."""
    if any(getattr(module, "hf_quantizer", None) is not None for module in model.modules()):
        return  # The layers that transformers loaded quantized are still local and quantized.
    for module in model.modules():
        config = getattr(module, "config", None)
        getattr(config, "__dict__", {}).pop("quantization_config", None)
