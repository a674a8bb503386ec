"""Backward passes through a streamed model, which load one unit at a time."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors.torch import load, save
from torch.utils.checkpoint import checkpoint

from ._products import Observer
from ._streamed_model import StreamedModel, Unit, run_unit

_BATCH_TOKENS = 1024

ObserverFactory = Callable[[Unit], Observer | None]


def split_batches(windows: torch.Tensor) -> list[torch.Tensor]:
    return list(windows.split(max(_BATCH_TOKENS // windows.shape[1], 1)))


def select_window_indices(windows: torch.Tensor, max_tokens: int) -> torch.Tensor:
    """Returns the indices of evenly spaced windows, at least one."""
    count = min(max(max_tokens // windows.shape[1], 1), len(windows))
    return torch.arange(count) * len(windows) // count


def run_backward_pass(
    model: StreamedModel,
    batch: torch.Tensor,
    seed: int,
    make_observer: ObserverFactory,
    spill_directory: Path,
) -> None:
    """Backpropagates a random gradient whose covariance is the Hessian of the KL divergence.

    An observer gets the gradient of a product by registering a hook on `product.outputs`. It lacks
    any path that bypasses the outputs of a unit, such as keys and values that layers share.
    """
    with (
        model.intercept_units(functools.partial(_call_unit, model, make_observer)),
        tempfile.TemporaryFile(dir=spill_directory) as file,
    ):
        with _spill_saved_tensors(file):
            logits = model.model(input_ids=batch.to(model.device), use_cache=False).logits
        generator = torch.Generator(model.device).manual_seed(seed)
        logits.backward(_sample_gradient(logits.detach(), generator))


def _spill_saved_tensors(file: BinaryIO) -> Any:
    """Keeps each unit's inputs in `file`, so that memory does not grow with the layer count."""

    def write_tensor(tensor: torch.Tensor) -> tuple[int, int, torch.device]:
        data = save({"tensor": tensor.detach().contiguous()})
        return file.tell(), file.write(data), tensor.device

    def read_tensor(location: tuple[int, int, torch.device]) -> torch.Tensor:
        offset, size, device = location
        file.seek(offset)
        return load(file.read(size))["tensor"].to(device)

    return torch.autograd.graph.saved_tensors_hooks(write_tensor, read_tensor)


def _sample_gradient(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns a sample for each token with the covariance diag(p) - p p^T, for probabilities p."""
    gradient = torch.empty_like(logits)
    for window_logits, window_gradient in zip(logits, gradient, strict=True):
        probabilities = window_logits.softmax(-1)
        window_gradient.bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
        window_gradient.mul_(probabilities.sqrt())
        window_gradient.addcmul_(probabilities, window_gradient.sum(-1, keepdim=True), value=-1)
    return gradient


def _call_unit(
    model: StreamedModel,
    make_observer: ObserverFactory,
    unit: Unit,
    inputs: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Gradients are enabled only when the backward pass recomputes the unit."""
    # The checkpoint must receive every argument that has a gradient, such as a per-layer input.
    arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
    keys = [key for key, value in arguments.items() if getattr(value, "requires_grad", False)]
    tensors = [arguments.pop(key) for key in keys]
    arg_count, keywords = len(args), list(kwargs)

    def run(inputs: torch.Tensor, *tensors: torch.Tensor) -> Any:
        values = arguments | dict(zip(keys, tensors, strict=True))
        args, kwargs = map(values.get, range(arg_count)), {key: values[key] for key in keywords}
        observe = make_observer(unit) if torch.is_grad_enabled() else None
        with model.load_unit(unit) as parameters:
            return run_unit(unit, parameters, observe, inputs, *args, **kwargs)

    # OPT's position embedding takes a floating-point mask, but has no gradient for it.
    if isinstance(unit.module, torch.nn.Embedding) or not inputs.is_floating_point():
        return run(inputs, *tensors)
    return checkpoint(run, inputs.requires_grad_(), *tensors, use_reentrant=True)
