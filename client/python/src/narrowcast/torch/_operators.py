"""The torch.library operators through which graphs and autograd reach remote weights.

An operator cannot take a Python object, so each takes a handle: a tensor with the key of a
RemoteWeights. A tensor, unlike an integer, lets all layers of one shape share a compiled graph.
"""

import secrets
import weakref
from typing import Any

import grpc
import torch

from .._error import Error
from ._remote_weights import RemoteWeights

_weights_by_key: weakref.WeakValueDictionary[int, RemoteWeights] = weakref.WeakValueDictionary()


def make_handle(weights: RemoteWeights) -> torch.Tensor:
    """Returns a handle, which keeps `weights` alive for as long as a layer or a graph holds it."""
    key = secrets.randbits(63)  # Random, so that a graph from another process matches no weights.
    _weights_by_key[key] = weights
    with torch.inference_mode(False):
        handle = torch.tensor([key], device="cpu")
    handle.owned_weights = weights
    return handle


def needs_operator(input: torch.Tensor) -> bool:
    """Returns whether autograd or a tracer observes the call. Other calls skip the dispatcher."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(input) is not torch.Tensor
        or input.is_meta
        or torch.overrides.has_torch_function_unary(input)
        or (input.requires_grad and torch.is_grad_enabled())
    )


def is_compiling_inference(*inputs: torch.Tensor) -> bool:
    """Returns whether a graph may use `mlp`, which has no gradient.

    torch.compile captures a new graph when gradients are needed; tracing and export do not.
    """
    if torch.is_grad_enabled() and any(input.requires_grad for input in inputs):
        return False
    return bool(torch.compiler.is_dynamo_compiling())


def _get_weights(handle: torch.Tensor) -> Any:
    weights = _weights_by_key.get(handle.item())
    if weights is None:
        raise Error(
            grpc.StatusCode.NOT_FOUND,
            "the graph calls a RemoteLinear that was deleted or belongs to another process, or "
            "such a RemoteExperts; call offload in this process and capture the graph again",
        )
    return weights


def _compute_linear(
    input: torch.Tensor, handle: torch.Tensor, layer_index: int, out_features: int, is_f32: bool
) -> torch.Tensor:
    return _get_weights(handle).multiply(input, layer_index, "f32" if is_f32 else None)


def _make_fake_output(
    input: torch.Tensor, handle: torch.Tensor, layer_index: int, out_features: int, is_f32: bool
) -> torch.Tensor:
    dtype = torch.float32 if is_f32 else input.dtype
    return input.new_empty((*input.shape[:-1], out_features), dtype=dtype)


# The product is one operator, so a compiler cannot save dense weights in the forward pass.
def _compute_input_gradient(
    gradient: torch.Tensor, handle: torch.Tensor, layer_index: int, in_features: int
) -> torch.Tensor:
    weight = _get_weights(handle).dequantize(layer_index).to(gradient.device)
    with torch.autocast(gradient.device.type, enabled=False):
        return gradient.float() @ weight


def _make_fake_gradient(
    gradient: torch.Tensor, handle: torch.Tensor, layer_index: int, in_features: int
) -> torch.Tensor:
    return _make_fake_output(gradient, handle, layer_index, in_features, is_f32=True)


def _copy_weight(handle: torch.Tensor, layer_index: int, rows: int, cols: int) -> torch.Tensor:
    return _get_weights(handle).get_dense_weight(layer_index).clone()


def _make_fake_weight(handle: torch.Tensor, layer_index: int, rows: int, cols: int) -> torch.Tensor:
    return handle.new_empty((rows, cols), dtype=torch.float32)


def _compute_mlp(
    input: torch.Tensor,
    handle: torch.Tensor,
    out_features: int,
    experts: torch.Tensor | None,
    routing_weights: torch.Tensor | None,
) -> torch.Tensor:
    return _get_weights(handle).compute(input, experts=experts, routing_weights=routing_weights)


def _make_fake_mlp_output(
    input: torch.Tensor, handle: torch.Tensor, out_features: int, *routing: Any
) -> torch.Tensor:
    return input.new_empty((*input.shape[:-1], out_features))


def _compute_expert_linear(
    input: torch.Tensor, handle: torch.Tensor, experts: torch.Tensor, out_features: int
) -> torch.Tensor:
    """Multiplies row i of `input` by the matrix `experts[i]`, and returns f32."""
    stack = _get_weights(handle)
    return stack.client.linear(input, stack.bank, experts=experts[:, None], dtype="f32")[:, 0]


def _compute_expert_gradient(
    gradient: torch.Tensor, handle: torch.Tensor, experts: torch.Tensor, in_features: int
) -> torch.Tensor:
    stack, result = _get_weights(handle), _make_fake_rows(gradient, handle, experts, in_features)
    with torch.autocast(gradient.device.type, enabled=False):
        for expert in experts.unique().tolist():
            is_selected = experts == expert
            weight = stack.dequantize_expert(expert).to(gradient.device)
            result[is_selected] = gradient[is_selected].float() @ weight
    return result


def _make_fake_rows(
    input: torch.Tensor, handle: torch.Tensor, experts: torch.Tensor, features: int
) -> torch.Tensor:
    return input.new_empty((input.shape[0], features), dtype=torch.float32)


def _save_expert_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    operand, handle, experts, _ = inputs
    ctx.operand_features = operand.shape[-1]
    ctx.save_for_backward(handle, experts)


def _differentiate_expert_linear(ctx: Any, gradient: torch.Tensor) -> Any:
    arguments = *ctx.saved_tensors, ctx.operand_features
    return expert_linear_backward(gradient, *arguments), None, None, None


def _differentiate_expert_backward(ctx: Any, gradient: torch.Tensor) -> Any:
    return expert_linear(gradient, *ctx.saved_tensors, ctx.operand_features), None, None, None


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    operand, handle, ctx.layer_index, *_ = inputs
    ctx.operand_features = operand.shape[-1]
    ctx.save_for_backward(handle)


def _differentiate_linear(ctx: Any, gradient: torch.Tensor) -> Any:
    arguments = *ctx.saved_tensors, ctx.layer_index, ctx.operand_features
    return linear_backward(gradient, *arguments), None, None, None, None


def _differentiate_linear_backward(ctx: Any, gradient: torch.Tensor) -> Any:
    arguments = *ctx.saved_tensors, ctx.layer_index, ctx.operand_features
    return linear(gradient, *arguments, True), None, None, None


def _define_operator(
    name: str, kernel: Any, fake_kernel: Any, backward: Any = None, save: Any = _save_context
) -> Any:
    operator = torch.library.custom_op(
        f"narrowcast::{name}", kernel, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
    )
    operator.register_fake(fake_kernel)
    if backward is not None:
        operator.register_autograd(backward, setup_context=save)
    return operator


linear = _define_operator("linear", _compute_linear, _make_fake_output, _differentiate_linear)
linear_backward = _define_operator(
    "linear_backward", _compute_input_gradient, _make_fake_gradient, _differentiate_linear_backward
)
dequantize = _define_operator("dequantize", _copy_weight, _make_fake_weight)
mlp = _define_operator("mlp", _compute_mlp, _make_fake_mlp_output)
expert_linear = _define_operator(
    "expert_linear",
    _compute_expert_linear,
    _make_fake_rows,
    _differentiate_expert_linear,
    _save_expert_context,
)
expert_linear_backward = _define_operator(
    "expert_linear_backward",
    _compute_expert_gradient,
    _make_fake_rows,
    _differentiate_expert_backward,
    _save_expert_context,
)
