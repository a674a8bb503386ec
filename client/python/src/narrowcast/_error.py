"""The SDK's exception type, and argument checks that raise it."""

import numbers
import operator
import re
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import grpc
from google.protobuf.message import DecodeError

# gRPC's messages for a stream that a proxy reset after losing its replica. The last is grpc.aio's.
_STREAM_RESET = re.compile("RST_STREAM|Stream removed|No status received|Internal error from Core")
_MAX_TIMEOUT_SECONDS = 1e8  # gRPC treats a much longer timeout as already expired.


class Error(Exception):
    """A failed call.

    Attributes:
        code: A `grpc.StatusCode`.
        message: The actual value, the expected value and the remedy.
        index: The row-major index of the invalid element, if an element caused the failure.
    """

    def __init__(
        self, code: grpc.StatusCode, message: str, trailers: dict[str, str] | None = None
    ) -> None:
        super().__init__(code, message, trailers)
        trailers = trailers or {}
        self.code = code
        self.message = message
        index = trailers.get("narrowcast-fault-index")
        self.index = None if index is None else int(index)
        self._priority = int(trailers.get("narrowcast-fault-rank", 1))
        self._server_busy = trailers.get("narrowcast-retry") == "true"

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def convert_rpc_error(error: grpc.RpcError) -> Error:
    code, message = error.code(), error.details() or ""
    if code.name in ("INTERNAL", "UNKNOWN") and _STREAM_RESET.search(message):
        code = grpc.StatusCode.UNAVAILABLE
    return Error(code, message, dict(tuple(error.trailing_metadata() or ())))


def make_rpc_error(
    code: grpc.StatusCode, message: str, trailers: Mapping[str, str] | None = None
) -> Exception:
    """Returns a grpc.RpcError for a call whose status did not come from gRPC."""
    metadata = grpc.aio.Metadata(*(trailers or {}).items())
    error: Exception = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), metadata, message)
    return error


def release_frames(error: BaseException) -> None:
    """Unlinks `error` from stack frames, which would keep a call's buffers in a reference cycle."""
    error.__traceback__ = error.__context__ = None


def convert_exception(error: BaseException) -> BaseException:
    """Returns the exception that a public method raises for `error`. It refers to no buffer."""
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, MemoryError) or str(error) == "can't start new thread":
        message = f"the client's process is out of memory or threads ({error}); raise its limits"
        return Error(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
    if isinstance(error, DecodeError):
        message = f"the response is not a narrowcast message ({error}); check the address"
        return Error(grpc.StatusCode.INTERNAL, message)
    if isinstance(error, Error):
        release_frames(error)
    return error


def make_invalid_argument(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)


def require_string(value: object, parameter: str) -> str:
    """Returns "" for None."""
    if value is not None and not isinstance(value, str):
        raise make_invalid_argument(f"{parameter} must be a string, got {value!r}")
    if value and not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise make_invalid_argument(f"{parameter} must be encodable as UTF-8, got {value!r}")
    return value or ""


def require_seconds(value: Any, parameter: str) -> float:
    """Clamps `value` to a range that gRPC accepts."""
    if not isinstance(value, (float, int, numbers.Real)) or value != value:
        raise make_invalid_argument(f"{parameter} must be a number of seconds, got {value!r}")
    return float(min(max(value, 0), _MAX_TIMEOUT_SECONDS))


def require_integers(values: Any, parameter: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        message = f"{parameter} must be a sequence of integers, got {values!r}"
        raise make_invalid_argument(message) from None


def make_unknown_name_error(parameter: str, name: object, names: Iterable[str]) -> Error:
    return make_invalid_argument(f"{parameter} must be one of {', '.join(names)}; got {name!r}")
