"""Blocking and asyncio gRPC channels behind one interface.

The layers above are written once, as coroutines. The coroutines of BlockingChannel never suspend,
so `run_blocking` completes a call with one `send` and needs no event loop.
"""

import asyncio
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, ClassVar, TypeVar

import grpc

from .._error import Error, make_rpc_error
from ..v1 import narrowcast_pb2 as pb
from .call_monitor import POLL_SECONDS, AsyncioCallMonitor, BlockingCallMonitor, start_watchdog
from .endpoint import Endpoint, get_method_path
from .interrupts import check_not_interrupted
from .liveness_probe import LivenessProbe
from .socket_pool import CallSocket, SocketPool
from .stream_pool import AsyncioStream, BlockingStream, StreamPool

T = TypeVar("T")
Request = bytes | Iterator[bytes]  # The messages of an upload are an iterator.
Metadata = tuple[tuple[str, str], ...]

_LOCK_COUNT = 64  # Keys hash to a fixed set of locks, so memory use is bounded.
_SOCKET_BUFFER_BYTES = 128 << 10  # A socket accepts this much even if the server reads nothing.
_DEADLINE_GRACE_SECONDS = 0.25  # The grace period for gRPC to enforce a deadline itself.
_CLOSE_TIMEOUT_SECONDS = 1


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a coroutine on a BlockingChannel suspended")


def _get_timeout(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


class _ChannelBase:
    """Sends serialized messages. A failed RPC raises grpc.RpcError, CANCELLED after `reset`."""

    _grpc_module: ClassVar[Any]
    _stream_type: ClassVar[Any]
    _monitor_type: ClassVar[Any]
    _lock_type: ClassVar[Any]

    def __init__(self, endpoint: Endpoint, connect_timeout: float) -> None:
        self.endpoint, self.connect_timeout = endpoint, connect_timeout
        self.is_closed = False
        self.preemption_count = 0  # Resets of a healthy connection to cancel a single RPC.
        self._locks = [self._lock_type() for _ in range(_LOCK_COUNT)]
        self._probe = LivenessProbe(endpoint, self.reset)
        self._monitor_call = functools.partial(self._monitor_type, self._probe)
        self.stream_pool = StreamPool(self._monitor_call)
        self.socket_pool = SocketPool(self._probe)
        self._open_grpc_channel()

    def check_usable(self) -> None:
        if self.is_closed:
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed; connect again")

    def reset(self) -> None:
        """Cancels every RPC and reconnects. Any thread may call it, and it does not block."""
        raise NotImplementedError

    def _open_grpc_channel(self) -> None:
        attempt_seconds = max(1, min(20, self.connect_timeout))
        self._channel = channel = self.endpoint.open_channel(self._grpc_module, attempt_seconds)
        methods = pb.DESCRIPTOR.services_by_name["NarrowcastService"].methods_by_name
        stubs = {method: channel.unary_unary(get_method_path(method)) for method in methods}
        for method in "LoadBank", "LoadHessian":
            stubs[method] = channel.stream_unary(get_method_path(method))
        self._stubs, stream_type = stubs, self._stream_type
        self.stream_pool.open_stream = lambda method, metadata: stream_type(
            channel.stream_stream(get_method_path(f"{method}Stream")), metadata
        )


class BlockingChannel(_ChannelBase):
    _grpc_module, _stream_type, _lock_type = grpc, BlockingStream, threading.Lock
    _monitor_type = BlockingCallMonitor

    def __init__(self, endpoint: Endpoint, connect_timeout: float) -> None:
        start_watchdog()
        self._reset_lock = threading.RLock()
        self._outstanding_bytes = 0  # An estimate of the bytes sent since the last response.
        super().__init__(endpoint, connect_timeout)

    def start_call(self, method: str, request: Request, deadline: float, metadata: Metadata) -> Any:
        """Returns None if the channel was reset or closed concurrently."""
        self._outstanding_bytes += _SOCKET_BUFFER_BYTES
        with contextlib.suppress(ValueError):
            return self._stubs[method].future(request, _get_timeout(deadline), metadata)
        return None

    async def finish_call(self, call: Any, deadline: float) -> bytes:
        try:
            with self._monitor_call(call.cancel, deadline):
                response: bytes = call.result()
        finally:
            call.cancel()
        self._outstanding_bytes = 0
        return response

    async def make_call(
        self, method: str, request: Request, deadline: float, metadata: Metadata
    ) -> bytes:
        """A direct RPC is faster than a future, but nothing can end it during a blocked write."""
        self._outstanding_bytes += len(request) if isinstance(request, bytes) else 0
        if isinstance(request, bytes) and self._outstanding_bytes <= _SOCKET_BUFFER_BYTES:
            # gRPC cancels a direct RPC only with its channel. Other RPCs are then retried.
            cancel = functools.partial(self._reset_if_current, self._channel, True)
            try:
                with self._monitor_call(cancel, deadline + _DEADLINE_GRACE_SECONDS):
                    response: bytes = self._stubs[method](request, _get_timeout(deadline), metadata)
            except ValueError:  # gRPC raises this for a closed channel.
                pass
            else:
                self._outstanding_bytes = 0
                return response
        elif (call := self.start_call(method, request, deadline, metadata)) is not None:
            return await self.finish_call(call, deadline)
        raise make_rpc_error(grpc.StatusCode.CANCELLED, "the connection was closed")

    async def call_on_stream(
        self, method: str, request: bytes, deadline: float, metadata: Metadata
    ) -> bytes | None:
        self._outstanding_bytes += len(request)
        response = await self.stream_pool.send_request(request, deadline, (method, metadata))
        if response is not None:
            self._outstanding_bytes = 0
        return response

    async def receive_packet(
        self, call_socket: CallSocket, max_bytes: int, deadline: float
    ) -> bytes:
        return call_socket.receive(max_bytes, deadline)

    async def sleep(self, seconds: float) -> None:
        check_not_interrupted()
        time.sleep(seconds)

    @staticmethod
    async def run_task(task: Callable[[], T]) -> T:
        return task()

    async def acquire_lock(self, key: str, deadline: float) -> Any:
        """Returns the lock for `key`, which the caller must release, or None after `deadline`."""
        lock = self._locks[hash(key) % _LOCK_COUNT]
        while not lock.acquire(timeout=min(_get_timeout(deadline), POLL_SECONDS)):
            check_not_interrupted()
            if time.monotonic() >= deadline:
                return None
        return lock

    def reset(self) -> None:
        self._reset_if_current(self._channel, is_preemption=False)
        self.socket_pool.close()

    def close(self) -> None:
        """Cancels every RPC. Any thread may call it."""
        with self._reset_lock:
            if self.is_closed:
                return
            self.is_closed = True
        self.stream_pool.close()
        self.socket_pool.close()
        try:
            self._close_in_background(self._channel).join(_CLOSE_TIMEOUT_SECONDS)
        except RuntimeError:  # The process is at its thread limit, or is exiting.
            self._channel.close()

    def _reset_if_current(self, channel: Any, is_preemption: bool) -> None:
        with self._reset_lock:
            if channel is self._channel and not self.is_closed:
                self._close_in_background(channel)
                self.preemption_count += is_preemption
                self._open_grpc_channel()

    @staticmethod
    def _close_in_background(channel: Any) -> threading.Thread:
        """gRPC's `close` waits for a blocked write, which lasts until the server reads or exits."""
        thread = threading.Thread(target=channel.close, name="narrowcast-close", daemon=True)
        thread.start()
        return thread


class AsyncioChannel(_ChannelBase):
    _grpc_module, _stream_type, _lock_type = grpc.aio, AsyncioStream, asyncio.Lock
    _monitor_type = AsyncioCallMonitor
    sleep = staticmethod(asyncio.sleep)
    run_task: Any = staticmethod(asyncio.to_thread)  # Slow functions must not block the loop.

    def __init__(self, endpoint: Endpoint, connect_timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: weakref.WeakSet[Any] = weakref.WeakSet()
        super().__init__(endpoint, connect_timeout)

    def check_usable(self) -> None:
        super().check_usable()
        if not self._is_in_loop():
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION,
                "the client belongs to another event loop; call connect_async in the running "
                "event loop, or use connect, whose client needs none",
            )

    def start_call(self, method: str, request: Request, deadline: float, metadata: Metadata) -> Any:
        call = self._stubs[method](request, timeout=_get_timeout(deadline), metadata=metadata)
        self._calls.add(call)
        return call

    async def finish_call(self, call: Any, deadline: float) -> bytes:
        with self._monitor_call(call.cancel, deadline):
            response: bytes = await call
        return response

    async def make_call(
        self, method: str, request: Request, deadline: float, metadata: Metadata
    ) -> bytes:
        call = self.start_call(method, request, deadline, metadata)
        return await self.finish_call(call, deadline)

    def call_on_stream(
        self, method: str, request: bytes, deadline: float, metadata: Metadata
    ) -> Awaitable[bytes | None]:
        return self.stream_pool.send_request(request, deadline, (method, metadata))

    async def receive_packet(
        self, call_socket: CallSocket, max_bytes: int, deadline: float
    ) -> bytes:
        """Returns b"" if the socket ends, which the monitor causes at `deadline`."""
        with (
            self._monitor_call(call_socket.shut_down, deadline),
            contextlib.suppress(ConnectionError),
        ):
            return await self._loop.sock_recv(call_socket.socket, max_bytes)
        return b""

    async def acquire_lock(self, key: str, deadline: float) -> Any:
        lock = self._locks[hash(key) % _LOCK_COUNT]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_get_timeout(deadline)):
                await lock.acquire()
            return lock
        return None

    def reset(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._reconnect)

    def close(self) -> None:
        self.is_closed = True
        if self._loop.is_running() and not self._is_in_loop():
            with contextlib.suppress(RuntimeError):  # The loop was closed after the check.
                self._loop.call_soon_threadsafe(self._disconnect)
                return
        self._disconnect()

    def _is_in_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def _reconnect(self) -> None:
        if not self.is_closed:
            self._disconnect()
            self._open_grpc_channel()

    def _disconnect(self) -> None:
        self.stream_pool.close()
        self.socket_pool.close()
        for call in list(self._calls):
            with contextlib.suppress(RuntimeError):  # A closed loop cannot wake the call's waiters.
                call.cancel()
        with contextlib.suppress(RuntimeError):
            run_blocking(self._channel.close())  # Without a grace period, it never suspends.


Channel = BlockingChannel | AsyncioChannel
