"""Builds a transformers model on a served checkpoint, and rebinds a model after a reload."""

import collections
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._client import Client
from .._error import make_invalid_argument
from ._expert_detection import is_experts_module
from ._experts import BoundExperts, RemoteExperts
from ._fused_mlp import FusedMlp
from ._fused_weights import FusedWeights, get_row_offsets
from ._layer import RemoteLinear
from ._offload import offload
from ._remote_weights import ExpertStack
from ._selection import EXCLUDED, NOT_INCLUDED, get_base_model, get_checkpoint_names
from ._served_source import fetch_weights, require_shape
from ._version_guard import VersionGuard

Directory = str | os.PathLike[str]


@dataclass(frozen=True)
class _Origin:
    """The arguments of `from_pretrained` with which `rebind` reads the local tensors again."""

    directory: Directory | None
    prefix: str
    options: dict[str, Any]


def from_pretrained(
    directory: Directory,
    client: Client,
    *,
    prefix: str = "",
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    spread: bool = False,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """Returns the transformers model of a checkpoint that the server has in its --weights.

    Only the tensors that are not quantized are read from `directory`. The model's attribute
    `offloaded` is the result of `offload`, which documents `prefix`, `include`, `exclude` and
    `spread`. A quantized layer that is not offloaded is dequantized into this process.

    Raises FAILED_PRECONDITION if the server has not reloaded changed files, or reloads meanwhile.

    Args:
        model_class: A model class or an auto class. The default is the config's architecture.
        options: Passed to the `from_pretrained` of that class, such as `dtype` and `device_map`.
    """
    from ._local_loader import load_local_model  # It imports transformers, which is optional.

    guard = VersionGuard("from_pretrained")
    local = load_local_model(directory, client, prefix, model_class, options, guard)
    model = local.model
    devices = _find_devices(model)
    selection: dict[str, Any] = {"include": include, "exclude": exclude, "head": True}
    model.offloaded = offload(
        model, client, prefix=prefix, spread=spread, _guard=guard, **selection
    )
    for module_name, module in model.named_modules():
        if isinstance(module, RemoteLinear | RemoteExperts):
            module._dtype_probe = module._dtype_probe.to(devices[module_name])
        elif any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            reason = model.offloaded.skipped.get(module_name, EXCLUDED)
            if is_experts_module(module_name, module) and reason not in (EXCLUDED, NOT_INCLUDED):
                raise make_invalid_argument(
                    f"{module_name} cannot run on the server: {reason}; pass exclude='experts' to "
                    "dequantize the experts into this process"
                )
            for name, values in local.read_served_parameters(module_name).items():
                setattr(module, name, torch.nn.Parameter(values.to(devices[module_name])))
    guard.verify()
    if os.path.isdir(directory):
        directory = os.path.abspath(directory)  # Links stay unresolved, as a reload may move them.
    model._narrowcast_origin = _Origin(directory, prefix, options)
    return model


def _find_devices(model: torch.nn.Module) -> dict[str, torch.device]:
    """Maps each module to the device of a local parameter in it or in its nearest ancestor."""
    devices = {"": torch.device("cpu")}
    for name, module in model.named_modules():
        local_devices = (p.device for p in module.parameters() if not p.is_meta)
        devices[name] = next(local_devices, devices[name.rpartition(".")[0]])
    return devices


def rebind(
    model: torch.nn.Module, directory: Directory | None = None, *, prefix: str | None = None
) -> None:
    """Switches `model` to the weights that its server has now, or fails and changes nothing.

    No forward pass of the model may be running. Copies of the model keep their weights.
    Raises FAILED_PRECONDITION if the server has not reloaded changed files, or reloads meanwhile.

    Args:
        directory: The checkpoint from which to reload the local tensors, such as norms, of a
            transformers model. The default is that of `from_pretrained`; for any other model, the
            local tensors are then unchanged.
        prefix: As for `offload`. The default is that of `from_pretrained`.
    """
    groups: dict[FusedWeights, list[RemoteLinear]] = collections.defaultdict(list)
    experts: dict[str, RemoteExperts] = {}
    for name, module in model.named_modules():
        if isinstance(module, RemoteLinear) and module.bank.name:
            groups[module._weights].append(module)
        elif isinstance(module, RemoteExperts) and module.banks["down"].name:
            experts[name] = module
    served: list[FusedWeights | ExpertStack] = [*groups]
    served += (stack for module in experts.values() for stack in module._bound.stacks.values())
    if not served:
        raise make_invalid_argument(
            "the model uses no tensor of a server's --weights; build it with from_pretrained, or "
            "with offload and no format"
        )
    guard = VersionGuard("rebind")
    for item in served:
        guard.add_replica(item.client, item.bank.affinity, item.bank.name)
    slots = {weights: _fetch_slots(weights) for weights in groups}

    origin = getattr(get_base_model(model), "_narrowcast_origin", _Origin(None, "", {}))
    directory = origin.directory if directory is None else directory
    origin = _Origin(directory, origin.prefix if prefix is None else prefix, origin.options)
    updates, tensors = _read_local_tensors(model, served[0].client, origin, guard)
    checkpoint_names = get_checkpoint_names(model)
    bindings = {
        module: _fetch_experts(module, checkpoint_names[name], tensors)
        for name, module in experts.items()
    }
    guard.verify()

    for weights, layers in groups.items():
        for layer in layers:
            layer._bind(*slots[weights][layer._layer_index])
    for module, bound in bindings.items():
        module._bound = bound
    for module in model.modules():
        if isinstance(module, FusedMlp) and module._fusion is not None:
            module._fusion.bind_banks()
    with torch.inference_mode():  # Unlike no_grad, it also permits writes to inference tensors.
        for target, values in updates:
            target.copy_(values)
    get_base_model(model)._narrowcast_origin = origin


def _fetch_slots(weights: FusedWeights) -> list[tuple[FusedWeights, int]]:
    """Returns the new weights of each layer in `weights`, and the layer's index in them."""
    bank, row_counts = weights.bank, weights.row_counts
    names = bank.name.split(",") if len(row_counts) > 1 else [bank.name]
    slots = []
    for item in fetch_weights(weights.client, names, row_counts, bank.affinity):
        row_count = get_row_offsets(item.row_counts, item.bank.block[0])[-1] + item.row_counts[-1]
        require_shape(item.bank, (row_count, bank.shape[1]))
        slots += [(item, index) for index in range(len(item.row_counts))]
    return slots


def _fetch_experts(
    module: RemoteExperts, checkpoint_name: str, tensors: dict[str, torch.Tensor]
) -> BoundExperts:
    stacks = {}
    for role, stack in module._bound.stacks.items():
        bank = stack.client.bank(stack.bank.name, affinity=stack.bank.affinity)
        require_shape(bank, stack.bank.shape)
        stacks[role] = ExpertStack(stack.client, bank)
    biases = {
        name: tensors.get(f"{checkpoint_name}.{name}", bias)
        for name, bias in module._bound.biases.items()
    }
    return BoundExperts(module._structure, stacks, biases)


def _read_local_tensors(
    model: torch.nn.Module, client: Client, origin: _Origin, guard: VersionGuard
) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], dict[str, torch.Tensor]]:
    """Returns pairs of a local tensor and its new values, and the new tensors by name."""
    if origin.directory is None:
        return [], {}
    from ._local_loader import load_local_model

    base_model = get_base_model(model)
    if not hasattr(base_model, "from_pretrained"):
        message = f"directory needs a transformers model, got {type(base_model).__name__}"
        raise make_invalid_argument(message)
    options = origin.options | {"dtype": base_model.dtype, "device_map": None}
    local = load_local_model(
        origin.directory, client, origin.prefix, type(base_model), options, guard
    )
    tensors, updates = local.model.state_dict(), []
    for module_name, checkpoint_name in get_checkpoint_names(model).items():
        module = model.get_submodule(module_name)
        for name, target in (module._parameters | module._buffers).items():
            values = tensors.get(f"{checkpoint_name}.{name}".lstrip("."))
            if target is None or values is None:
                continue
            if values.is_meta:
                values = local.read_served_parameters(checkpoint_name)[name]
            if values.shape != target.shape:
                raise make_invalid_argument(
                    f"{checkpoint_name}.{name} has the shape {tuple(values.shape)} in "
                    f"{origin.directory} and {tuple(target.shape)} here; use from_pretrained"
                )
            updates.append((target, values))
    return updates, tensors
