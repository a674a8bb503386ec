"""The PlanarLinear operation. Output rows are independent, so chunking never changes a result."""

import math
from collections.abc import Awaitable
from functools import partial

import grpc

from .. import _arrays
from .._arrays import Array, ArraySpec, DenseTensor, RawArray
from .._error import Error, make_invalid_argument, require_integers
from .._quantized import Layout, Planes, Quantized
from .._transport.connection import CallContext
from .._transport.transfer_dispatcher import TransferDispatcher
from ..v1 import narrowcast_pb2 as pb
from .banks import Bank, bind_banks, make_bank_with_id
from .row_operation import (
    EXPERT_INDEX_BYTES,
    OTHER_FIELD_BYTES,
    RowOperation,
    RowTooWideError,
    check_activations,
    check_experts,
    check_weights,
)
from .small_call import Operands, RequestTemplate, SmallCallCache
from .wide_linear import multiply_in_slices

_Inputs = tuple[DenseTensor, DenseTensor | None, DenseTensor | None]  # Activations, bias, experts.


def _infer_output_shape(inputs: _Inputs, weights: tuple[int, ...]) -> tuple[int, ...]:
    activations, experts = inputs[0].raw.shape, inputs[2]
    check_weights(weights, "weights")
    check_activations(activations, weights)
    check_experts(experts, activations, weights)
    return *(activations[:-1] if experts is None else experts.raw.shape), weights[-2]


def _make_bank_request(bank: Bank, dtype: str) -> pb.PlanarLinearRequest:
    if bank.name:
        return pb.PlanarLinearRequest(
            dtype=dtype, name=bank.name, expected_bank_id=bank._expected_id
        )
    return pb.PlanarLinearRequest(dtype=dtype, bank=bank.id)


async def run_linear(
    dispatcher: TransferDispatcher,
    cache: SmallCallCache,
    context: CallContext,
    operands: Operands,
    dtype: str | None,
) -> Array:
    """`operands` are the activations, the weights, the bias and the experts."""
    connection, settings = dispatcher.connection, dtype
    activations = _arrays.read_float_tensor(operands[0], "activations")
    weights = operands[1]
    bias = None if operands[2] is None else _arrays.read_float_tensor(operands[2], "bias")
    experts = None if operands[3] is None else _arrays.read_tensor(operands[3], "experts")
    dtype = activations.dtype if dtype is None else dtype
    itemsize = connection.get_itemsize(dtype, "dtype")
    tensors = activations, bias, experts
    if isinstance(weights, Bank):
        await bind_banks(connection, context, [weights])
        paths = "activations", "bias", "experts"
        inputs = {path: tensor for path, tensor in zip(paths, tensors, strict=True) if tensor}
        if (template := cache.find(operands, settings)) is None:
            spec = ArraySpec(_infer_output_shape(tensors, weights.shape), itemsize)
            template = RequestTemplate(_make_bank_request(weights, dtype), inputs, spec, dtype)
            cache.add(operands, settings, template)
        if template.is_small(connection):
            output = await template.run(connection, context, inputs)
            return _arrays.to_array(output, dtype, activations.device)
    elif not isinstance(weights, Quantized):
        message = f"weights must be a Bank or a Quantized, got {type(weights).__name__}"
        raise make_invalid_argument(message)

    try:
        output = await _run_any_width(dispatcher, context, tensors, weights, dtype)
    except RowTooWideError as error:
        raise Error(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"{error}; raise the server's --max-message, or pass a Quantized or a bank from load, "
            "whose weights the client can divide",
        ) from None
    return _arrays.to_array(output, dtype, activations.device)


async def _run_any_width(
    dispatcher: TransferDispatcher,
    context: CallContext,
    tensors: _Inputs,
    weights: Bank | Quantized,
    dtype: str,
) -> RawArray:
    """Raises RowTooWideError if the weights must be divided and this client lacks them."""
    activations, bias, experts = tensors
    try:
        return await _run_chunked_call(dispatcher, context, tensors, weights, dtype)
    except RowTooWideError:
        formats = dispatcher.connection.formats
        if isinstance(weights, Quantized):
            source, affinity = Layout.read_quantized(formats, weights), ""
        elif weights._planes is not None:
            layout = Layout(formats, weights.format, weights.shape, weights.block)
            source, affinity = (layout, weights._planes), weights.affinity
            bank = await dispatcher.connection.channel.run_task(partial(make_bank_with_id, *source))
            if bank.id != weights.id:
                raise make_invalid_argument(
                    f"the arrays of bank {weights.id} were modified after load; load them again"
                ) from None
        else:
            raise

    def multiply(
        activations: DenseTensor, bank: Bank, bias: DenseTensor | None, dtype: str
    ) -> Awaitable[RawArray]:
        return _run_chunked_call(dispatcher, context, (activations, bias, experts), bank, dtype)

    arguments = source, affinity, activations, bias, dtype
    return await multiply_in_slices(dispatcher, context, multiply, *arguments)


async def _run_chunked_call(
    dispatcher: TransferDispatcher,
    context: CallContext,
    tensors: _Inputs,
    weights: Bank | Quantized,
    dtype: str,
) -> RawArray:
    connection, (activations, bias, experts) = dispatcher.connection, tensors
    itemsize = connection.get_itemsize(dtype, "dtype")
    weights_shape = require_integers(weights.shape, "shape")
    shape = _infer_output_shape(tensors, weights_shape)
    *_, out_features, in_features = weights_shape
    row_count = math.prod(activations.raw.shape[:-1])
    rows = activations.raw.reshape(row_count, in_features)
    top_k, index_bytes = (1, 0) if experts is None else (shape[-2], EXPERT_INDEX_BYTES)
    input_row_bytes = -(-in_features * rows.itemsize // max(top_k, 1))
    row_bytes = out_features * itemsize + index_bytes + input_row_bytes

    constants: Planes = {}
    if isinstance(weights, Quantized):
        layout, planes = Layout.read_quantized(connection.formats, weights)
        is_single_chunk = row_count * top_k <= max(connection.chunk_bytes // row_bytes, 1)
        if is_single_chunk and sum(a.nbytes for a in planes.values()) <= connection.chunk_bytes:
            request = pb.PlanarLinearRequest(dtype=dtype, weights=layout.make_header())
            constants = {f"weights.{name}": plane for name, plane in planes.items()}
        else:
            weights = await connection.channel.run_task(lambda: make_bank_with_id(layout, planes))
    if isinstance(weights, Bank):
        request = _make_bank_request(weights, dtype)
        await bind_banks(connection, context, [weights])
    request.activations.dtype = activations.dtype

    if bias is not None:
        used_bytes = sum(plane.nbytes for plane in constants.values()) + OTHER_FIELD_BYTES
        used_bytes += min(rows.nbytes + index_bytes * row_count * top_k, connection.chunk_bytes)
        if bias.raw.nbytes > (free_bytes := connection.info.limits.max_message_bytes - used_bytes):
            message = f"bias has {bias.raw.nbytes} bytes, but only {free_bytes} fit in a request"
            raise RowTooWideError(message)
        request.bias.CopyFrom(pb.Tensor(dtype=bias.dtype, shape=bias.raw.shape))
        constants["bias.data"] = bias.raw
    element_inputs = {}
    if experts is not None:
        request.experts.dtype = experts.dtype
        element_inputs["experts"] = experts.raw.reshape(row_count, top_k)

    spec = ArraySpec((row_count, top_k, out_features), itemsize)
    row_inputs = {"activations": rows}
    operation = RowOperation(request, row_inputs, element_inputs, constants, spec, row_bytes)
    return (await dispatcher.run_operation(context, operation)).reshape(shape)
