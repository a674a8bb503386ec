"""Makes RPCs with credentials, deadlines and retries."""

import copy
import os
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from .._embedded import EmbeddedServer
from .._error import (
    Error,
    convert_rpc_error,
    make_unknown_name_error,
    release_frames,
    require_seconds,
)
from ..v1 import narrowcast_pb2 as pb
from .buffer_pool import pool_lock
from .channel import Channel, Metadata
from .retry_policy import RetryAction, RetryPolicy, is_server_unavailable
from .socket_pool import (
    HANDSHAKE_TIMEOUT_SECONDS,
    MAX_PACKET_BYTES,
    METHOD_PREFIXES,
    RESPONSE_OVERHEAD_BYTES,
    SUCCESS_PREFIX,
    CallSocket,
    check_invalid_argument,
)
from .traffic import Traffic

_MAX_ERROR_PACKET_BYTES = 16 << 10

_jitter_random = random.Random()  # The caller may have seeded the global generator.
_grpc_process_id: int | None = None


def check_not_forked() -> None:
    """Raises in a process that was forked after gRPC started, where a call could hang."""
    global _grpc_process_id
    _grpc_process_id = _grpc_process_id or os.getpid()
    if is_forked():
        raise Error(
            grpc.StatusCode.FAILED_PRECONDITION,
            "this process was forked after narrowcast connected, and gRPC is not fork-safe; "
            'use multiprocessing\'s "spawn" start method, or connect only after forking',
        )


def is_forked() -> bool:
    return _grpc_process_id != os.getpid()


def is_valid_bank_header(value: str) -> bool:
    return 0 < len(value) <= 1024 and value.isascii() and value.isprintable()


class SharedMemoryUnavailableError(Exception):
    """The server cannot use this client's regions. `code` is None if registration failed."""

    def __init__(self, code: grpc.StatusCode | None = None) -> None:
        self.code = code


@dataclass
class CallContext:
    """The state that all requests of one call share."""

    deadline: float
    routing_key: str = ""  # The narrowcast-bank header, which a proxy hashes to select a replica.
    reload: Callable[[], Awaitable[None]] | None = None  # Uploads what a NOT_FOUND may refer to.
    uses_shared_memory: bool = False

    @property
    def remaining_seconds(self) -> float:
        return max(self.deadline - time.monotonic(), 0)


class Connection:
    def __init__(self, channel: Channel, timeout: float, server: EmbeddedServer | None) -> None:
        self.channel = channel
        self._timeout, self._server = timeout, server
        self.traffic = Traffic()

    async def open(self, chunk_bytes: int | None, use_sockets: bool) -> None:
        self.info = await self.fetch_info(self.make_context(None))
        self.formats = {name: row for row in self.info.formats for name in (row.name, *row.aliases)}
        self._itemsizes: dict[str, int] = {row.name: row.bytes for row in self.info.dtypes}
        limits = self.info.limits
        # Idle streams must leave some of the connection's HTTP/2 streams for unary RPCs.
        stream_pool = self.channel.stream_pool
        stream_pool.max_streams = min(stream_pool.max_streams, limits.max_streams // 2)
        if not use_sockets:
            self.channel.socket_pool.max_sockets = 0
        # Three quarters of a message are reserved for a bias or for inline weights.
        max_chunk_bytes = limits.max_message_bytes // 4
        self.chunk_bytes = max(min(chunk_bytes or limits.piece_bytes, max_chunk_bytes), 1)
        self.custom_chunk_bytes = self.chunk_bytes if chunk_bytes else None
        self.max_chunk_bytes: int = self.custom_chunk_bytes or max_chunk_bytes

    async def close(self) -> None:
        if not is_forked():
            self.channel.close()
        if self._server is not None:
            await self.channel.run_task(self._server.stop)

    async def fetch_info(self, context: CallContext) -> pb.GetInfoResponse:
        response = await self.call_unary(context, "GetInfo", b"")
        info: pb.GetInfoResponse = pb.GetInfoResponse.FromString(response)
        return info

    def get_itemsize(self, dtype: str, parameter: str) -> int:
        if not isinstance(dtype, str) or dtype not in self._itemsizes:
            raise make_unknown_name_error(parameter, dtype, self._itemsizes)
        return self._itemsizes[dtype]

    def compute_deadline(self, timeout: float | None) -> float:
        timeout = self._timeout if timeout is None else require_seconds(timeout, "timeout")
        return time.monotonic() + timeout

    def make_context(self, timeout: float | None) -> CallContext:
        check_not_forked()
        return CallContext(self.compute_deadline(timeout))

    def start_call(self, context: CallContext, method: str, request: bytes) -> Any:
        """Starts a first attempt, which the caller passes to `call_unary` or cancels, or None."""
        metadata = self._make_metadata(context)
        return self.channel.start_call(method, request, context.deadline, metadata)

    async def call_unary(
        self, context: CallContext, method: str, request: bytes, first_attempt: Any = None
    ) -> bytes:
        def make_attempt() -> Awaitable[bytes]:
            nonlocal first_attempt
            call, first_attempt = first_attempt, None
            if call is not None:
                return self.channel.finish_call(call, context.deadline)
            metadata = self._make_metadata(context)
            return self.channel.make_call(method, request, context.deadline, metadata)

        return await self._run_with_retries(context, make_attempt)

    async def call_inline(
        self, context: CallContext, method: str, request: bytes, output_bytes: int, can_stream: bool
    ) -> bytes:
        """Makes a compute call with inline payloads, on the fastest path that is available.

        The first attempt tries a call socket and then a stream. Retries are unary RPCs.
        """
        channel, is_first_attempt = self.channel, True

        async def make_attempt() -> bytes:
            nonlocal is_first_attempt
            metadata, response = self._make_metadata(context), None
            if is_first_attempt:
                is_first_attempt = False
                response = await self._call_on_socket(context, method, request, output_bytes)
                if response is None and can_stream:
                    channel.check_usable()
                    deadline = context.deadline
                    response = await channel.call_on_stream(method, request, deadline, metadata)
            if response is None:
                channel.check_usable()
                return await channel.make_call(method, request, context.deadline, metadata)
            with pool_lock:
                self.traffic.streamed_calls += can_stream
            return response

        return await self._run_with_retries(context, make_attempt)

    async def upload(
        self, context: CallContext, method: str, make_requests: Callable[[], Iterator[bytes]]
    ) -> bytes:
        def make_attempt() -> Awaitable[bytes]:
            metadata = self._make_metadata(context)
            return self.channel.make_call(method, make_requests(), context.deadline, metadata)

        return await self._run_with_retries(context, make_attempt)

    async def upload_shares(
        self, context: CallContext, shares: Iterable[Iterator[bytes]]
    ) -> list[bytes]:
        """Makes one attempt at concurrent LoadBank calls. Returns no response if any fails."""
        channel, metadata, calls = self.channel, self._make_metadata(context), []
        try:
            for requests in shares:
                call = channel.start_call("LoadBank", requests, context.deadline, metadata)
                if call is None:
                    return []
                calls.append(call)
            return [await channel.finish_call(call, context.deadline) for call in calls]
        except grpc.RpcError as error:
            release_frames(error)
            return []
        finally:
            for call in calls:
                call.cancel()

    async def _call_on_socket(
        self, context: CallContext, method: str, request: bytes, output_bytes: int
    ) -> bytes | None:
        """Returns None if the caller must use gRPC, which may reach another replica."""
        pool, max_bytes = self.channel.socket_pool, output_bytes + RESPONSE_OVERHEAD_BYTES
        packet_bytes = max(len(request) + 1, max_bytes)
        if packet_bytes > pool.max_packet_bytes or context.remaining_seconds == 0:
            return None
        call_socket = pool.acquire_idle() or await self._open_socket(context.deadline)
        if call_socket is None:
            return None
        if packet_bytes > pool.max_packet_bytes:  # The ticket has lowered the limit.
            pool.idle.append(call_socket)
            return None
        packet = METHOD_PREFIXES[method] + request
        packet = await self._exchange_packets(call_socket, packet, max_bytes, context.deadline)
        if packet:
            pool.idle.append(call_socket)
        if not packet.startswith(SUCCESS_PREFIX):
            check_invalid_argument(packet)
            return None
        with pool_lock:
            self.traffic.socket_calls += 1
        return packet[len(SUCCESS_PREFIX) :]

    async def _open_socket(self, deadline: float) -> CallSocket | None:
        """Raises grpc.RpcError if the server does not respond."""
        channel, pool = self.channel, self.channel.socket_pool
        if (call_socket := pool.create_socket()) is None:
            return None
        try:
            metadata = channel.endpoint.metadata
            response = await channel.make_call("CreateSocketTicket", b"", deadline, metadata)
        except grpc.RpcError as rpc_error:
            error = convert_rpc_error(rpc_error)
            if is_server_unavailable(error) or error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
            release_frames(rpc_error)
            response = b""
        ticket = pb.CreateSocketTicketResponse.FromString(response)
        if call_socket.connect(ticket.socket):
            timeout_time = min(deadline, time.monotonic() + HANDSHAKE_TIMEOUT_SECONDS)
            packet = await self._exchange_packets(
                call_socket, ticket.ticket.encode(), 0, timeout_time
            )
            channel.check_usable()
            if packet.startswith(SUCCESS_PREFIX):
                pool.max_packet_bytes = min(ticket.max_packet_bytes, MAX_PACKET_BYTES)
                return call_socket
        if time.monotonic() < deadline:
            pool.start_backoff()
        return None

    async def _exchange_packets(
        self, call_socket: CallSocket, packet: bytes, max_bytes: int, deadline: float
    ) -> bytes:
        """Returns b"" if there is no response. The socket is then shut down."""
        response, max_bytes = b"", max(max_bytes, _MAX_ERROR_PACKET_BYTES)
        try:
            if call_socket.send(packet):
                response = await self.channel.receive_packet(call_socket, max_bytes, deadline)
        finally:
            if not response:
                call_socket.shut_down()
        return response

    def _make_metadata(self, context: CallContext) -> Metadata:
        self.channel.check_usable()
        key = context.routing_key
        header = (("narrowcast-bank", key),) if is_valid_bank_header(key) else ()
        return self.channel.endpoint.metadata + header

    async def _run_with_retries(
        self, context: CallContext, make_attempt: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        channel, reload = self.channel, context.reload
        policy = RetryPolicy(channel.connect_timeout, bool(reload), context.uses_shared_memory)
        while True:
            preemption_count = channel.preemption_count
            try:
                return await make_attempt()
            except grpc.RpcError as rpc_error:
                release_frames(rpc_error)
                error = convert_rpc_error(rpc_error)
            channel.check_usable()
            if channel.preemption_count != preemption_count:
                policy.restart_connect_timeout()
            action = policy.select_action(error, time.monotonic())
            if action is RetryAction.FALL_BACK:
                raise SharedMemoryUnavailableError(error.code)
            if is_server_unavailable(error):
                message = f"{channel.endpoint.diagnose_failure(error.message)} ({error.message})"
                error = Error(grpc.StatusCode.UNAVAILABLE, message)
            if action is RetryAction.FAIL:
                raise copy.copy(error)  # Raising a local variable would create a reference cycle.
            if action is not RetryAction.RELOAD:
                backoff = policy.advance_backoff() * _jitter_random.uniform(0.5, 1)
                await channel.sleep(min(backoff, context.remaining_seconds))
            if context.remaining_seconds == 0:
                message = f"the deadline passed while retrying after: {error.message}"
                raise Error(grpc.StatusCode.DEADLINE_EXCEEDED, message)
            if reload and action is not RetryAction.BACKOFF:
                await reload()
