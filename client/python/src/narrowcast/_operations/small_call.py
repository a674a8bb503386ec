"""Linear and mlp calls that fit in one small request, for which the client's own time dominates.

A call is validated and serialized once for each combination of banks, dtypes and shapes. A repeated
call only joins its payloads with the cached bytes.
"""

import ctypes
import functools
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import Array, ArraySpec, DenseTensor, RawArray, to_array
from .._transport import wire
from .._transport.buffer_pool import pool_lock
from .._transport.connection import CallContext, Connection
from .._transport.socket_pool import METHOD_PREFIXES, SUCCESS_PREFIX
from .._transport.transfer import SMALL_PAYLOAD_BYTES
from ..v1 import narrowcast_pb2 as pb
from .banks import Bank

_MAX_TEMPLATES = 8192

# The arguments of a call that may be arrays or banks, in a fixed order. The activations are first.
Operands = Sequence[Array | Bank | None]


@functools.lru_cache(256)
def _make_prototype(spec: ArraySpec, dtype: str, is_torch: bool) -> Array:
    """Returns an array for `empty_like`, which is torch's fastest way to allocate."""
    return to_array(np.empty(spec.shape, spec.dtype), dtype, "cpu" if is_torch else None)


def _is_torch_type(array_type: type) -> bool:
    """Subclasses are excluded, because their `data_ptr` need not address their values."""
    torch = sys.modules.get("torch")
    return torch is not None and array_type in (torch.Tensor, torch.nn.Parameter)


class RequestTemplate:
    """A serialized request without its payloads.

    `tensors` has the arrays among the call's operands, in the same order, keyed by field path.
    """

    def __init__(
        self,
        request: Any,
        tensors: Mapping[str, DenseTensor],
        output: ArraySpec,
        dtype: str,
    ) -> None:
        self.method = request.DESCRIPTOR.name.removesuffix("Request")
        self.output, self.dtype = output, dtype
        self.input_bytes = [tensor.raw.nbytes for tensor in tensors.values()]
        self.payload_bytes = sum(self.input_bytes) + output.nbytes
        self.prefixes = []  # The bytes that precede each input payload.
        for path, tensor in tensors.items():
            wire.write_spec(request, path, tensor.dtype, tensor.raw.shape)
            size = tensor.raw.nbytes
            self.prefixes.append(wire.encode_prefix(request.DESCRIPTOR, f"{path}.data", size))
        self.prefixes[0] = request.SerializeToString() + self.prefixes[0]

    def is_small(self, connection: Connection) -> bool:
        return self.payload_bytes <= min(SMALL_PAYLOAD_BYTES, connection.chunk_bytes)

    async def run(
        self, connection: Connection, context: CallContext, tensors: Mapping[str, DenseTensor]
    ) -> RawArray:
        request, output = b"", self.output
        for prefix, (_, raw, _) in zip(self.prefixes, tensors.values(), strict=True):
            request += prefix + (raw.byteswap() if raw.dtype.byteorder == ">" else raw).tobytes()
        response = await connection.call_inline(context, self.method, request, output.nbytes, True)
        with pool_lock:
            connection.traffic.message_bytes += self.payload_bytes
        response_type = getattr(pb, f"{self.method}Response")
        result = np.empty(output.shape, output.dtype)
        result[...] = wire.decode_payload(response, response_type, "output.data", result)
        return result


class _PacketTemplate:
    """A small call on a call socket, whose arrays are read and written without any conversion."""

    def __init__(self, template: RequestTemplate, arrays: list[Array]) -> None:
        prefixes = [METHOD_PREFIXES[template.method] + template.prefixes[0], *template.prefixes[1:]]
        # For each input: its prefix and, for a torch tensor, the function that views its memory.
        self.inputs = [
            (prefix, (ctypes.c_char * size).from_address if _is_torch_type(type(array)) else None)
            for prefix, size, array in zip(prefixes, template.input_bytes, arrays, strict=True)
        ]
        output, is_torch = template.output, _is_torch_type(type(arrays[0]))
        self.prototype = _make_prototype(output, template.dtype, is_torch)
        self.torch = sys.modules["torch"] if is_torch else None
        self.view_output = (ctypes.c_char * output.nbytes).from_address
        header = pb.Tensor(dtype=template.dtype, shape=output.shape)
        self.response_prefix = SUCCESS_PREFIX + wire.encode_output_prefix(header, output.nbytes)
        self.response_bytes = len(self.response_prefix) + output.nbytes
        self.payload_bytes = template.payload_bytes

    @staticmethod
    def supports(array: Array) -> bool:
        is_plain = type(array) is np.ndarray and array.dtype.isnative
        return (is_plain or _is_torch_type(type(array))) and 0 not in array.shape


def _describe_call(operands: Operands, settings: object) -> tuple[object, list[Array]]:
    """Returns a key that determines the call's request apart from its payloads, and its arrays.

    Raises an exception if an operand is neither a bank nor an array with a dtype and a shape.
    """
    key, arrays = [settings], []
    for operand in operands:
        if operand is None:
            key.append(None)
        elif type(operand) is Bank:
            key.append(operand._identity)
        else:
            key += type(operand), operand.dtype, operand.shape  # type: ignore[union-attr]
            arrays.append(operand)
    return tuple(key), arrays


class SmallCallCache:
    """The templates of one client. `settings` is a call's other arguments, as a tuple."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._idle_sockets = connection.channel.socket_pool.idle
        self._templates: dict[object, RequestTemplate] = {}
        self._packet_templates: dict[object, _PacketTemplate] = {}

    def find(self, operands: Operands, settings: object) -> RequestTemplate | None:
        try:
            return self._templates.get(_describe_call(operands, settings)[0])
        except (AttributeError, TypeError):
            return None

    def add(self, operands: Operands, settings: object, template: RequestTemplate) -> None:
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
            self._packet_templates.clear()
        try:
            key, arrays = _describe_call(operands, settings)
            self._templates[key] = template
        except (AttributeError, TypeError):  # An operand is a list, for example.
            return
        is_supported = template.is_small(self._connection) and template.dtype in (
            "f32",
            "bf16",
            "f16",
        )
        if is_supported and all(map(_PacketTemplate.supports, arrays)):
            self._packet_templates[key] = _PacketTemplate(template, arrays)

    def try_repeat_call(self, operands: Operands, settings: object, deadline: float) -> Array:
        """Repeats a cached call on an idle call socket, blocking the calling thread.

        Returns None if that is not possible, or if the call fails. The caller then makes the call
        in full, which reports any error. This function needs no `run_guarded`.
        """
        if not self._idle_sockets or time.monotonic() >= deadline:
            return None
        try:
            key, arrays = _describe_call(operands, settings)
            template = self._packet_templates[key]
            parts: list[Any] = []
            for (prefix, view_memory), array in zip(template.inputs, arrays):  # noqa: B905
                if view_memory is None:
                    parts += prefix, array.tobytes()
                elif (
                    array.is_cpu
                    and array.is_contiguous()
                    and array.grad_fn is None
                    and not array.is_neg()
                    and (address := array.data_ptr())
                ):
                    parts += prefix, view_memory(address)
                else:
                    return None
            call_socket = self._idle_sockets.pop()
        except (AttributeError, LookupError, RuntimeError, TypeError):
            return None
        if not call_socket.send(b"".join(parts)):
            return None
        # The output is allocated while the server computes.
        if (torch := template.torch) is not None:
            output = torch.empty_like(template.prototype)
            if type(output) is not torch.Tensor:  # A dispatch mode has replaced it.
                return None
            output_memory = template.view_output(output.data_ptr())
        response = call_socket.receive(template.response_bytes + 1, deadline)
        if not response:
            return None
        self._idle_sockets.append(call_socket)
        prefix = template.response_prefix
        if len(response) != template.response_bytes or not response.startswith(prefix):
            return None
        with pool_lock:
            traffic = self._connection.traffic
            traffic.message_bytes += template.payload_bytes
            traffic.streamed_calls += 1
            traffic.socket_calls += 1
        if torch is None:
            prototype = template.prototype
            return np.ndarray(prototype.shape, prototype.dtype, response, len(prefix)).copy()
        output_memory.raw = response[len(prefix) :]
        return output
