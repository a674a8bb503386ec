"""The Mlp operation. It checks what chunking depends on, and the server checks the rest."""

import math
import numbers

import grpc

from .. import _arrays
from .._arrays import Array, ArraySpec, DenseTensor, RawArray
from .._error import Error, make_invalid_argument, require_string
from .._transport.connection import CallContext
from .._transport.transfer_dispatcher import TransferDispatcher
from .._transport.wire import write_spec
from ..v1 import narrowcast_pb2 as pb
from .banks import Bank, bind_banks, make_reference
from .row_operation import (
    RowOperation,
    RowTooWideError,
    check_activations,
    check_experts,
    check_weights,
)
from .small_call import Operands, RequestTemplate, SmallCallCache

_ROW_FIELDS = "activations", "experts", "routing_weights"
_WEIGHT_FIELDS = "gate_up", "gate", "up", "down"
_BIAS_FIELDS = "gate_up_bias", "gate_bias", "up_bias", "down_bias"
_OPERAND_FIELDS = *_ROW_FIELDS, *_WEIGHT_FIELDS, *_BIAS_FIELDS

# The activation, alpha, up_offset, limit, interleaved and the output dtype.
MlpSettings = tuple[str, float | None, float | None, float | None, bool, str | None]


def _read_operands(operands: Operands) -> tuple[dict[str, DenseTensor], dict[str, Bank]]:
    """Returns the arrays, keyed by the path of their tensor, and the banks, keyed by field."""
    tensors, banks = {}, {}
    for field, operand in zip(_OPERAND_FIELDS, operands, strict=True):
        if operand is None and field not in ("activations", "down"):
            continue
        if isinstance(operand, Bank) and field not in _ROW_FIELDS:
            banks[field] = operand
        elif field in _WEIGHT_FIELDS:
            message = f"{field} must be a Bank from load or bank, got {type(operand).__name__}"
            raise make_invalid_argument(message)
        elif field == "experts":
            tensors[field] = _arrays.read_tensor(operand, field)
        else:
            path = field if field in _ROW_FIELDS else f"{field}.tensor"
            tensors[path] = _arrays.read_float_tensor(operand, field)
    return tensors, banks


def _infer_output_shape(tensors: dict[str, DenseTensor], banks: dict[str, Bank]) -> tuple[int, ...]:
    fields = [field for field in _WEIGHT_FIELDS if field in banks]
    if fields[:-1] not in (["gate_up"], ["gate", "up"], ["up"]):
        raise make_invalid_argument(
            f"mlp needs down with gate_up, with gate and up, or with up; got {', '.join(fields)}"
        )
    for field in fields:
        check_weights(banks[field].shape, f"the weights of {field}")
    activations, experts = tensors["activations"].raw.shape, tensors.get("experts")
    check_activations(activations, banks[fields[0]].shape)
    check_experts(experts, activations, banks[fields[0]].shape)
    if (routing_weights := tensors.get("routing_weights")) is not None:
        if experts is None:
            raise make_invalid_argument("routing_weights must be omitted without experts")
        if routing_weights.raw.shape != experts.raw.shape:
            raise make_invalid_argument(
                f"routing_weights needs the shape of experts, {experts.raw.shape}, got "
                f"{routing_weights.raw.shape}"
            )
    return *activations[:-1], banks["down"].shape[-2]


def _make_request(banks: dict[str, Bank], settings: MlpSettings, dtype: str) -> pb.MlpRequest:
    activation, alpha, up_offset, limit, interleaved, _ = settings
    activation = require_string(activation, "activation")
    request = pb.MlpRequest(activation=activation, interleaved=bool(interleaved), dtype=dtype)
    for field, value in ("alpha", alpha), ("up_offset", up_offset), ("limit", limit):
        if isinstance(value, numbers.Real):
            setattr(request, field, float(value))
        elif value is not None:
            raise make_invalid_argument(f"{field} must be a number, got {value!r}")
    for field, bank in banks.items():
        message = getattr(request, field)
        (message.bank if field in _BIAS_FIELDS else message).CopyFrom(make_reference(bank))
    return request


async def run_mlp(
    dispatcher: TransferDispatcher,
    cache: SmallCallCache,
    context: CallContext,
    operands: Operands,
    settings: MlpSettings,
) -> Array:
    """`operands` has one item for each of `_OPERAND_FIELDS`."""
    connection = dispatcher.connection
    tensors, banks = _read_operands(operands)
    activations = tensors["activations"]
    dtype = activations.dtype if settings[-1] is None else settings[-1]
    await bind_banks(connection, context, list(banks.values()))
    if (template := cache.find(operands, settings)) is None:
        itemsize = connection.get_itemsize(dtype, "dtype")
        spec = ArraySpec(_infer_output_shape(tensors, banks), itemsize)
        template = RequestTemplate(_make_request(banks, settings, dtype), tensors, spec, dtype)
        cache.add(operands, settings, template)
    if template.is_small(connection):
        output = await template.run(connection, context, tensors)
    else:
        request = _make_request(banks, settings, dtype)
        output = await _run_chunked_mlp(dispatcher, context, request, tensors, template.output)
    return _arrays.to_array(output, dtype, activations.device)


async def _run_chunked_mlp(
    dispatcher: TransferDispatcher,
    context: CallContext,
    request: pb.MlpRequest,
    tensors: dict[str, DenseTensor],
    output: ArraySpec,
) -> RawArray:
    connection, row_count = dispatcher.connection, math.prod(output.shape[:-1])
    row_inputs, biases = {}, {}
    for path, (dtype, raw, _) in tensors.items():
        write_spec(request, path, dtype, raw.shape)
        if path in _ROW_FIELDS:
            row_inputs[path] = raw.reshape(row_count, raw.shape[-1])
        else:
            biases[f"{path}.data"] = raw
    spec = ArraySpec((row_count, 1, output.shape[-1]), output.itemsize)
    row_bytes = sum(rows.shape[1] * rows.itemsize for rows in row_inputs.values())
    row_bytes += output.shape[-1] * output.itemsize
    max_message_bytes = connection.info.limits.max_message_bytes
    if (bias_bytes := sum(bias.nbytes for bias in biases.values())) > max_message_bytes // 2:
        raise Error(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"the biases have {bias_bytes} bytes, but only {max_message_bytes // 2} fit in a "
            "request; make them resident with load",
        )
    # The server reads the weights once for each chunk, so chunks are as large as is allowed.
    chunk_bytes = connection.max_chunk_bytes
    operation = RowOperation(request, row_inputs, {}, biases, spec, row_bytes, chunk_bytes)
    try:
        return (await dispatcher.run_operation(context, operation)).reshape(output.shape)
    except RowTooWideError as error:
        message = f"{error}; raise the server's --max-message"
        raise Error(grpc.StatusCode.RESOURCE_EXHAUSTED, message) from None
