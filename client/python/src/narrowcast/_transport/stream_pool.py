"""Reusable streams for small calls. The schema has the protocol at PlanarLinearStream."""

import asyncio
import contextlib
import queue
import random
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import grpc

from .._error import release_frames

# Each stream uses server memory and one of the connection's HTTP/2 streams. A model whose layers
# have different affinities needs two for each layer.
_MAX_STREAMS = 128
_REJECTION_CODES = grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNIMPLEMENTED
_REOPEN_BACKOFF_SECONDS = 1  # No stream is opened for this long after the server rejects one.
# A proxy selects a replica only when a stream opens, so old streams would bypass a restarted one.
# Each lifetime is random, so that the streams of a model are not all reopened at once.
_LIFETIME_RANGE_SECONDS = 10, 20

_lifetime_random = random.Random()  # The caller may have seeded the global generator.


def _compute_expiry_time() -> float:
    return time.monotonic() + _lifetime_random.uniform(*_LIFETIME_RANGE_SECONDS)


class AsyncioStream:
    def __init__(self, stub: Any, metadata: Any) -> None:
        self.call = stub(metadata=metadata)
        self.expiry_time = _compute_expiry_time()
        self._first_write: asyncio.Task[None] | None = None

    async def send_request(self, request: bytes) -> bytes | None:
        try:
            if self._first_write is None:
                # It waits for the connection, and cancelling the RPC does not end that wait.
                self._first_write = asyncio.create_task(self.call.write(request))
                await self._first_write
            else:
                await self.call.write(request)
            return await self.call.read() or None
        except asyncio.InvalidStateError:
            return None

    async def finish(self) -> None:
        await self.call.done_writing()
        await self.call.code()

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # A closed loop cannot wake the call's waiters.
            self.call.cancel()
            if self._first_write is not None:
                self._first_write.cancel()


class BlockingStream:
    def __init__(self, stub: Any, metadata: Any) -> None:
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._requests = requests
        self.expiry_time = _compute_expiry_time()
        self.call = stub(iter(requests.get, None), metadata=metadata)
        # gRPC reads `requests` in a thread, which must exit however the stream ends.
        if not self.call.add_callback(lambda: requests.put(None)):
            requests.put(None)

    async def send_request(self, request: bytes) -> bytes | None:
        self._requests.put(request)
        return next(self.call, None)

    async def finish(self) -> None:
        self._requests.put(None)
        self.call.code()

    def cancel(self) -> None:
        self.call.cancel()


# `send_request` returns None or raises RpcError if the stream ends.
_Stream = AsyncioStream | BlockingStream
_StreamKey = tuple[str, Any]  # The method and the metadata.
_MonitorCall = Callable[[Callable[[], None], float], AbstractContextManager[None]]


class StreamPool:
    """Each stream carries one call at a time, and keeps the metadata that it was opened with."""

    open_stream: Callable[[str, Any], _Stream]  # The channel sets it whenever it connects.

    def __init__(self, monitor_call: _MonitorCall) -> None:
        self._monitor_call = monitor_call
        self._lock = threading.RLock()  # A signal handler may close the client during a call.
        self._idle: list[tuple[_StreamKey, _Stream]] = []  # The most recently used is last.
        self._busy: set[_Stream] = set()
        self.max_streams = _MAX_STREAMS
        self._backoff_until = 0.0

    async def send_request(self, request: bytes, deadline: float, key: _StreamKey) -> bytes | None:
        """Returns the response, or None if the caller must send the request as a unary RPC."""
        if time.monotonic() >= deadline:
            return None
        with self._lock:
            stream = self._acquire_stream(key)
            if stream is None:
                return None
            self._busy.add(stream)
        response, is_expired = None, time.monotonic() >= stream.expiry_time
        try:
            with self._monitor_call(stream.cancel, deadline):
                if is_expired:
                    await stream.finish()
                else:
                    response = await stream.send_request(request)
        except grpc.RpcError as error:
            release_frames(error)
            if error.code() in _REJECTION_CODES:
                self._backoff_until = time.monotonic() + _REOPEN_BACKOFF_SECONDS
        finally:
            if response is None:
                stream.cancel()  # Otherwise a later call could receive the late response.
            with self._lock:
                self._busy.discard(stream)
                if response is not None:
                    self._idle.append((key, stream))
        return await self.send_request(request, deadline, key) if is_expired else response

    def close(self) -> None:
        """Cancels every stream that is open now."""
        with self._lock:
            streams = [*self._busy, *(stream for _, stream in self._idle)]
            self._idle = []
        for stream in streams:
            stream.cancel()

    def _acquire_stream(self, key: _StreamKey) -> _Stream | None:
        for i in reversed(range(len(self._idle))):
            if self._idle[i][0] == key:
                return self._idle.pop(i)[1]
        # Opening a stream costs more than a unary RPC, so a full pool evicts no live stream.
        self._idle = [entry for entry in self._idle if not entry[1].call.done()]
        is_full = len(self._busy) + len(self._idle) >= self.max_streams
        if is_full or time.monotonic() < self._backoff_until:
            return None
        try:
            return self.open_stream(*key)
        except ValueError:  # gRPC raises this for a channel that was closed concurrently.
            return None
