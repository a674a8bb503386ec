"""Encodes and decodes payload fields without copying them through protobuf.

Protobuf would copy a payload three times on send and twice on receive. A parser merges repeated
occurrences of a nested message, so each payload can instead be appended to its serialized message.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import grpc
import numpy as np

from .._arrays import RawArray, to_payload
from .._error import Error
from ..v1 import narrowcast_pb2 as pb

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


@functools.cache
def _get_field_numbers(descriptor: Any, path: str) -> tuple[int, ...]:
    name, _, subpath = path.partition(".")
    field = descriptor.fields_by_name[name]
    return (field.number, *(_get_field_numbers(field.message_type, subpath) if subpath else ()))


def get_output_slice_field(request: Any, path: str) -> str:
    """Returns the request field that holds the region slice for the response payload at `path`."""
    has_single_output = "output_place" in request.DESCRIPTOR.fields_by_name
    return "output_place" if has_single_output else f"{path.replace('.', '_')}_place"


@functools.lru_cache(256)
def encode_prefix(descriptor: Any, path: str, size: int) -> bytes:
    """Returns the tags and lengths that precede `size` bytes at `path`, such as "input.data"."""
    prefix = b""
    for field_number in reversed(_get_field_numbers(descriptor, path)):
        tag = field_number << 3 | _LENGTH_DELIMITED
        prefix = _encode_varint(tag) + _encode_varint(len(prefix) + size) + prefix
    return prefix


def encode_output_prefix(header: pb.Tensor, size: int) -> bytes:
    """Returns the bytes that precede the `size` bytes of output.data in a response."""
    tensor: bytes = header.SerializeToString() + encode_prefix(pb.Tensor.DESCRIPTOR, "data", size)
    return encode_prefix(pb.MlpResponse.DESCRIPTOR, "output", len(tensor) + size) + tensor


def write_spec(message: Any, path: str, dtype: str, shape: tuple[int, ...]) -> None:
    """Sets the dtype and the shape of the tensor at `path`, such as "up_bias.tensor"."""
    tensor = functools.reduce(getattr, path.split("."), message)
    tensor.dtype, tensor.shape[:] = dtype, shape


def split_payload(raw: RawArray, max_bytes: int) -> Iterator[RawArray]:
    """Yields views of `raw` that have its elements in row-major order, whatever its strides."""
    if raw.nbytes <= max_bytes or raw.size == 1:
        yield raw
    elif len(raw) == 1:
        yield from split_payload(raw[0], max_bytes)
    else:
        step = max(max_bytes // (raw.nbytes // len(raw)), 1)
        for start in range(0, len(raw), step):
            yield from split_payload(raw[start : start + step], max_bytes)


def encode_message(message: Any, payloads: Mapping[str, RawArray | bytes]) -> bytes:
    """Serializes `message` with each array or serialized submessage at its field path."""
    parts = [message.SerializeToString()]
    for path, value in payloads.items():
        payload = value if isinstance(value, bytes) else to_payload(value)
        parts += encode_prefix(message.DESCRIPTOR, path, len(payload)), payload
    return b"".join(parts)


def _decode_varint(message: memoryview, offset: int) -> tuple[int, int]:
    value = shift = 0
    while message[offset] > 0x7F:
        value |= (message[offset] & 0x7F) << shift
        offset, shift = offset + 1, shift + 7
    return value | message[offset] << shift, offset + 1


def _find_fields(message: memoryview, field_numbers: tuple[int, ...]) -> Iterator[memoryview]:
    offset = 0
    while offset < len(message):
        tag, offset = _decode_varint(message, offset)
        if tag & 7 in (_FIXED32, _FIXED64):
            offset += 4 if tag & 7 == _FIXED32 else 8
            continue
        size, offset = _decode_varint(message, offset)
        if tag & 7 == _VARINT:
            continue
        if tag >> 3 == field_numbers[0]:
            field = message[offset : offset + size]
            yield from _find_fields(field, field_numbers[1:]) if field_numbers[1:] else (field,)
        offset += size


def decode_string(response: bytes, response_type: Any, path: str) -> str:
    field_numbers = _get_field_numbers(response_type.DESCRIPTOR, path)
    *_, value = b"", *_find_fields(memoryview(response), field_numbers)
    return bytes(value).decode(errors="replace")


def decode_payload(response: bytes, response_type: Any, path: str, like: RawArray) -> RawArray:
    """Returns a view of the payload at `path`, which must have the shape and dtype of `like`."""
    try:
        fields = _find_fields(
            memoryview(response), _get_field_numbers(response_type.DESCRIPTOR, path)
        )
        *_, payload = memoryview(b""), *fields
        return np.frombuffer(payload, like.dtype).reshape(like.shape)
    except (IndexError, ValueError):
        message = f"{path} in the response must have {like.nbytes} bytes"
        raise Error(grpc.StatusCode.INTERNAL, message) from None
