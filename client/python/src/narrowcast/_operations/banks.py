"""Uploads, finds, lists and drops banks."""

import functools
import hashlib
import re
import secrets
import struct
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

import grpc
import numpy as np

from .._arrays import DenseTensor, to_payload
from .._error import Error, make_invalid_argument, require_string
from .._quantized import Layout, Planes
from .._transport.connection import CallContext, Connection, is_valid_bank_header
from .._transport.wire import encode_message, split_payload
from ..v1 import narrowcast_pb2 as pb

_WINDOW_BYTES = 1 << 20  # gRPC sends about this much of one stream per round trip.
_MIN_PARALLEL_ROUND_TRIP_SECONDS = 0.002  # On a faster link, an upload uses one stream.


@dataclass(frozen=True)
class Bank:
    """Weights, or a bias, on a server.

    Attributes:
        id: The SHA-256 of the weights. It is empty in a bank from `named_banks`.
        format: The weights' format, or the dtype of a bias, whose `block` is (0, 0).
        name: The tensor's name in the server's --weights, if any. Calls use the weights with `id`
            while they are resident or have this name, and then fail with FAILED_PRECONDITION. A
            bank from `named_banks` is pinned to the weights that its first call finds.
        affinity: Banks with the same affinity share open streams and, behind a proxy, a replica.
            Use one affinity for a whole model, or one for each layer to spread it over replicas.
    """

    id: str
    format: str
    shape: tuple[int, ...]
    block: tuple[int, int]
    name: str = ""
    affinity: str = field(default="", compare=False)
    # The weights are uploaded again if the server evicts them or restarts.
    _planes: Planes | None = field(default=None, repr=False, compare=False)
    # A cache key that is fast to hash, and that does not keep the planes alive.
    _identity: object = field(default_factory=object, init=False, repr=False, compare=False)
    # For a bank with no `id`: the id that each name had on first use. It has at most one entry.
    _pinned_ids: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def _expected_id(self) -> str:
        return self.id or self._pinned_ids.get(self.name, "")

    @functools.cached_property
    def _routing_key(self) -> str:
        return make_routing_key(self.affinity or self.name or self.id)


def make_routing_key(text: str) -> str:
    """Returns `text` if it is a valid header value, and otherwise encodes it."""
    return text if is_valid_bank_header(text) else text.encode()[-512:].hex()


def _parse_bank(message: pb.Bank, affinity: str = "") -> Bank:
    block = message.block.rows, message.block.cols
    return Bank(message.id, message.format, tuple(message.shape), block, message.name, affinity)


def _hash_bank(
    format: str, shape: tuple[int, ...], block: tuple[int, int], planes: Planes, affinity: str
) -> Bank:
    """Computes the id that the schema defines at `Bank.id`."""
    name, sizes = format.encode(), (len(shape), *shape, *block)
    digest = hashlib.sha256(struct.pack(f"<q{len(name)}s{len(sizes)}q", len(name), name, *sizes))
    for plane in planes.values():
        digest.update(to_payload(plane))
    return Bank(digest.hexdigest(), format, shape, block, affinity=affinity, _planes=planes)


def make_bank_with_id(layout: Layout, planes: Planes, affinity: str = "") -> Bank:
    return _hash_bank(layout.format.name, layout.shape, layout.block, planes, affinity)


def make_bias_bank(bias: DenseTensor, affinity: str) -> Bank:
    """Keeps a copy of the values, because they are small and often a trainable parameter."""
    if bias.raw.ndim not in (1, 2):
        raise make_invalid_argument(
            f"a bias needs the shape [rows] or [experts, rows], got {bias.raw.shape}; pass weights "
            "as a Quantized"
        )
    return _hash_bank(bias.dtype, bias.raw.shape, (0, 0), {"data": bias.raw.copy()}, affinity)


def make_reference(bank: Bank) -> pb.BankReference:
    if bank.name:
        return pb.BankReference(name=bank.name, expected_bank_id=bank._expected_id)
    return pb.BankReference(id=bank.id)


async def _fetch_bank(
    connection: Connection, context: CallContext, request: pb.GetBankRequest
) -> pb.Bank:
    response = await connection.call_unary(context, "GetBank", request.SerializeToString())
    bank: pb.Bank = pb.GetBankResponse.FromString(response).bank
    return bank


async def get_bank(connection: Connection, context: CallContext, name: str, affinity: str) -> Bank:
    """`name` may be a bank id."""
    is_id = re.fullmatch("[0-9a-f]{64}", name)
    request = pb.GetBankRequest(id=name) if is_id else pb.GetBankRequest(name=name)
    context = CallContext(context.deadline, make_routing_key(affinity or name))
    return _parse_bank(await _fetch_bank(connection, context, request), affinity)


def _select_routing_key(banks: Sequence[Bank]) -> str:
    """Prefers a bank that only its own replica can have, and then one that has an affinity."""
    if len(banks) == 1:
        return banks[0]._routing_key
    return min(
        banks, key=lambda bank: (bool(bank.name or bank._planes), not bank.affinity)
    )._routing_key


async def bind_banks(connection: Connection, context: CallContext, banks: Sequence[Bank]) -> None:
    """Routes the call of `context` to one replica, and reloads any of `banks` onto that replica."""
    context.routing_key = key = _select_routing_key(banks)
    deadline = context.deadline  # Capturing `context` would create a reference cycle.
    for bank in banks:
        if bank.name and not bank._expected_id:
            request = pb.GetBankRequest(name=bank.name)
            current = await _fetch_bank(connection, CallContext(deadline, key), request)
            bank._pinned_ids.setdefault(bank.name, current.id)  # Concurrent callers agree on it.

    async def reload_banks() -> None:
        for bank in reloadable_banks:
            await ensure_resident(connection, CallContext(deadline, key), bank)

    reloadable_banks = [bank for bank in banks if bank._planes is not None]
    context.reload = reload_banks if reloadable_banks else None


async def upload_unless_resident(
    connection: Connection,
    context: CallContext,
    kind: str,
    id: str,
    upload: Callable[[float], Awaitable[object]],
) -> None:
    """`kind` is "Bank" or "Hessian". Concurrent callers cause only one call of `upload`.

    The argument of `upload` is the round-trip time in seconds.
    """
    lock = await connection.channel.acquire_lock(id, context.deadline)
    if lock is None:
        raise Error(grpc.StatusCode.DEADLINE_EXCEEDED, "the deadline passed during an upload")
    try:
        start_time, request = time.monotonic(), getattr(pb, f"Get{kind}Request")(id=id)
        try:
            await connection.call_unary(context, f"Get{kind}", request.SerializeToString())
        except Error as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                raise
            await upload(time.monotonic() - start_time)
    finally:
        lock.release()


async def ensure_resident(connection: Connection, context: CallContext, bank: Bank) -> None:
    """Uploads `bank` unless the replica of `context` has it."""
    upload = functools.partial(_upload_bank, connection, context, bank)
    await upload_unless_resident(connection, context, "Bank", bank.id, upload)


async def _upload_bank(
    connection: Connection, context: CallContext, bank: Bank, round_trip_seconds: float
) -> None:
    assert bank._planes is not None
    payloads = {
        name: np.frombuffer(to_payload(raw), np.uint8) for name, raw in bank._planes.items()
    }

    def make_requests(share: pb.UploadShare | None = None) -> Iterator[bytes]:
        block = pb.Block(rows=bank.block[0], cols=bank.block[1]) if any(bank.block) else None
        header = pb.QuantizedTensor(format=bank.format, shape=bank.shape, block=block)
        yield pb.LoadBankRequest(weights=header, id=bank.id, share=share).SerializeToString()
        index, count = (0, 1) if share is None else (share.index, share.count)
        # Each message costs one extra round trip, so a share uses the largest chunks.
        chunk_bytes = connection.chunk_bytes if share is None else connection.max_chunk_bytes
        for name, payload in payloads.items():
            start, end = payload.size * index // count, payload.size * (index + 1) // count
            for chunk in split_payload(payload[start:end], chunk_bytes):
                yield encode_message(pb.LoadBankRequest(), {f"weights.{name}": chunk})

    limits, total_bytes = connection.info.limits, sum(map(len, payloads.values()))
    count = min(limits.max_upload_streams, limits.max_streams // 2, total_bytes // _WINDOW_BYTES)
    if count > 1 and round_trip_seconds >= _MIN_PARALLEL_ROUND_TRIP_SECONDS:
        upload_id = secrets.token_hex(16)
        shares = [pb.UploadShare(upload_id=upload_id, index=i, count=count) for i in range(count)]
        responses = await connection.upload_shares(context, map(make_requests, shares))
        if any(pb.LoadBankResponse.FromString(part).HasField("bank") for part in responses):
            return
    await connection.upload(context, "LoadBank", make_requests)


async def list_banks(
    connection: Connection, context: CallContext, named: bool, include_biases: bool
) -> list[Bank]:
    banks: list[Bank] = []
    request = pb.ListBanksRequest(named=named, include_biases=include_biases)
    while True:
        response = await connection.call_unary(context, "ListBanks", request.SerializeToString())
        page = pb.ListBanksResponse.FromString(response)
        banks += map(_parse_bank, page.banks)
        if not page.next_page_token:
            return banks
        request.page_token = page.next_page_token


async def drop_bank(connection: Connection, context: CallContext, bank: Bank | str) -> None:
    bank_id = bank.id if isinstance(bank, Bank) else require_string(bank, "bank")
    context.routing_key = bank._routing_key if isinstance(bank, Bank) else bank_id
    request = pb.DropBankRequest(id=bank_id).SerializeToString()
    await connection.call_unary(context, "DropBank", request)
