"""Uploads and drops the Hessians of the rule "calibrated"."""

import contextlib
import dataclasses
import numbers
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from .._arrays import Array, DenseTensor, RawArray, read_tensor
from .._error import Error, make_invalid_argument, require_string
from .._quantized import Layout
from .._transport.connection import CallContext, Connection
from .._transport.wire import encode_message, split_payload
from ..v1 import narrowcast_pb2 as pb
from .banks import upload_unless_resident

CALIBRATED_RULE = "calibrated"


@dataclass(frozen=True)
class Hessian:
    """A factored Hessian on a server.

    Attributes:
        id: The SHA-256 of the matrix and its settings.
        cols: The row and column count of the matrix.
        format: The format that it was factored for. It also serves every FP8 format.
        damping: The fraction of the diagonal's mean that is added to it, or None for 0.01.
        fallback: Empty, or the substitute for a singular matrix: "damping" if most columns are
            weighted by the damping alone, "diagonal" if only the diagonal is used, or "unweighted"
            if the diagonal is zero.
    """

    id: str
    cols: int
    format: str
    damping: float | None
    fallback: str
    # The server computes the id during the upload, so a random key selects the replica.
    _routing_key: str = field(repr=False, compare=False)
    _matrix: RawArray = field(repr=False, compare=False)


def read_hessian(array: Array, allow_diagonal: bool = False) -> DenseTensor:
    tensor = read_tensor(array, "hessian")
    if tensor.dtype != "f32":
        raise make_invalid_argument(
            f"hessian must be f32, got {tensor.dtype}; convert it with astype(numpy.float32) or "
            "float()"
        )
    shape = tensor.raw.shape
    if len(shape) not in (2 - allow_diagonal, 2) or shape[0] != shape[-1] or shape[0] == 0:
        raise make_invalid_argument(
            f"hessian needs the shape [cols, cols] with cols > 0, got {shape}; only quantize "
            "accepts a diagonal, of shape [cols]"
        )
    return tensor


async def _upload_hessian(
    connection: Connection, context: CallContext, hessian: Hessian
) -> pb.Hessian:
    def make_requests() -> Iterator[bytes]:
        yield pb.LoadHessianRequest(
            cols=hessian.cols, format=hessian.format, damping=hessian.damping, id=hessian.id
        ).SerializeToString()
        for chunk in split_payload(hessian._matrix, connection.chunk_bytes):
            yield encode_message(pb.LoadHessianRequest(), {"data": chunk})

    response = await connection.upload(context, "LoadHessian", make_requests)
    loaded: pb.Hessian = pb.LoadHessianResponse.FromString(response).hessian
    return loaded


async def load_hessian(
    connection: Connection,
    context: CallContext,
    matrix: RawArray,
    format: str,
    damping: float | None = None,
) -> Hessian:
    if damping is not None and not isinstance(damping, numbers.Real):
        raise make_invalid_argument(f"damping must be a number, got {damping!r}")
    key, format = secrets.token_hex(8), require_string(format, "format")
    hessian = Hessian("", len(matrix), format, damping and float(damping), "", key, matrix)
    loaded = await _upload_hessian(connection, CallContext(context.deadline, key), hessian)
    return dataclasses.replace(hessian, id=loaded.id, fallback=loaded.fallback)


async def drop_hessian(connection: Connection, context: CallContext, hessian: Hessian) -> None:
    request = pb.DropHessianRequest(id=hessian.id).SerializeToString()
    context = CallContext(context.deadline, hessian._routing_key)
    await connection.call_unary(context, "DropHessian", request)


@contextlib.asynccontextmanager
async def bind_hessian(
    connection: Connection,
    context: CallContext,
    argument: Hessian | Array | None,
    layout: Layout,
    options: pb.QuantizeRequest,
) -> AsyncIterator[Hessian | DenseTensor | None]:
    """Yields the resident Hessian or the diagonal of a Quantize call, and clears its rule.

    Routes the call to the Hessian's replica. A matrix is resident only until the context exits.
    """
    if argument is None:
        yield None
        return
    if options.rule not in ("", CALIBRATED_RULE) or options.scales_only:
        conflict = "scales_only" if options.scales_only else f"rule {options.rule!r}"
        raise make_invalid_argument(f"hessian and {conflict} are mutually exclusive; omit one")
    options.rule = ""
    source = argument if isinstance(argument, Hessian) else read_hessian(argument, True)
    cols = source.cols if isinstance(source, Hessian) else len(source.raw)
    if cols != layout.shape[-1]:
        raise make_invalid_argument(
            f"hessian needs {layout.shape[-1]} columns for an input of shape {layout.shape}, "
            f"got {cols}"
        )
    if isinstance(source, Hessian):
        hessian = source
    elif source.raw.ndim == 2:
        hessian = await load_hessian(connection, context, source.raw, layout.format.name)
    else:
        yield source
        return
    upload_context = CallContext(context.deadline, hessian._routing_key)
    context.routing_key = hessian._routing_key
    context.reload = lambda: upload_unless_resident(
        connection,
        upload_context,
        "Hessian",
        hessian.id,
        lambda _: _upload_hessian(connection, upload_context, hessian),
    )
    try:
        yield hessian
    finally:
        if hessian is not argument:
            with contextlib.suppress(Error):  # The server evicts a Hessian that remains.
                await drop_hessian(connection, context, hessian)
