"""Call sockets to a server on this host. The schema has the protocol at CreateSocketTicketRequest.

A socket belongs to one caller from its removal from `SocketPool.idle` until its return there, and
is closed when it is freed. An exception at any point, even from a signal handler, therefore
discards the socket, so that no other call can receive its response.
"""

import contextlib
import os
import re
import select
import socket
import sys
import time
import weakref

import grpc

from .._error import make_rpc_error
from ..v1 import narrowcast_pb2 as pb
from .buffer_pool import pool_lock
from .call_monitor import POLL_SECONDS
from .interrupts import check_not_interrupted
from .liveness_probe import LivenessProbe

SUCCESS_PREFIX = b"\0"  # The first byte of a response packet is a status code.
METHOD_PREFIXES = {
    "PlanarLinear": bytes([pb.SOCKET_METHOD_PLANAR_LINEAR]),
    "Mlp": bytes([pb.SOCKET_METHOD_MLP]),
    "Quantize": bytes([pb.SOCKET_METHOD_QUANTIZE]),
    "Dequantize": bytes([pb.SOCKET_METHOD_DEQUANTIZE]),
    "Cast": bytes([pb.SOCKET_METHOD_CAST]),
}
RESPONSE_OVERHEAD_BYTES = 1024  # A bound on the bytes of a response other than its payloads.
MAX_PACKET_BYTES = 200 << 10  # It fits in the default send buffer of a socket on Linux.
HANDSHAKE_TIMEOUT_SECONDS = 1

_MAX_SOCKETS = 32
_BACKOFF_SECONDS = 10  # No socket is opened for this long after an attempt has failed.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)

_all_sockets: "weakref.WeakSet[CallSocket]" = weakref.WeakSet()


def is_server_socket(name: str) -> bool:
    """The check stops a server from directing the client to another program's socket."""
    return re.fullmatch("narrowcast-[0-9a-f]{32}", name) is not None


def check_invalid_argument(packet: bytes) -> None:
    """Raises the grpc.RpcError of an invalid request, which no other path would accept either."""
    if packet[:1] == bytes([grpc.StatusCode.INVALID_ARGUMENT.value[0]]):
        error = pb.SocketError.FromString(packet[1:])
        raise make_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, error.message, error.trailers)


class CallSocket:
    """A non-blocking socket that carries one call at a time."""

    def __init__(self, probe: LivenessProbe) -> None:
        self._probe = probe
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._poller = select.poll()
        self._poller.register(self.socket, select.POLLIN)

    def __del__(self) -> None:
        if "socket" in vars(self):
            self.socket.close()

    @property
    def has_ended(self) -> bool:
        """An idle socket becomes readable when the server closes it."""
        return bool(self._poller.poll(0))

    def connect(self, name: str) -> bool:
        """Returns false unless a narrowcast server on this host listens on `name`."""
        return is_server_socket(name) and self.socket.connect_ex("\0" + name) == 0

    def send(self, packet: bytes) -> bool:
        try:
            self.socket.send(packet, _SEND_FLAGS)
        except OSError as error:
            if error.errno is None:  # A signal handler raised it, as a TimeoutError for example.
                raise
            return False
        return True

    def receive(self, max_bytes: int, deadline: float) -> bytes:
        """Blocks until the response arrives. Returns b"" if the socket ends or at `deadline`."""
        start_time = now = time.monotonic()
        while now < deadline:
            if self._poller.poll(1000 * min(deadline - now, POLL_SECONDS)):
                try:
                    return self.socket.recv(max_bytes)
                except ConnectionError:
                    break
            check_not_interrupted()
            self._probe.report_wait(start_time)
            now = time.monotonic()
        return b""

    def shut_down(self) -> None:
        """Cancels the call in flight, and wakes its caller. Any thread may call it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class SocketPool:
    def __init__(self, probe: LivenessProbe) -> None:
        self.idle: list[CallSocket] = []  # `pop` and `append` are atomic, so they need no lock.
        self.max_sockets = _MAX_SOCKETS if sys.platform == "linux" else 0
        self.max_packet_bytes = MAX_PACKET_BYTES  # The server may report less with a ticket.
        self._probe = probe
        self._sockets: weakref.WeakSet[CallSocket] = weakref.WeakSet()
        self._backoff_until = 0.0

    def acquire_idle(self) -> CallSocket | None:
        with contextlib.suppress(IndexError):
            while (call_socket := self.idle.pop()).has_ended:
                continue
            return call_socket
        return None

    def create_socket(self) -> CallSocket | None:
        """Returns an unconnected socket, or None if the pool is full or backing off."""
        with pool_lock:
            if len(self._sockets) >= self.max_sockets or time.monotonic() < self._backoff_until:
                return None
            try:
                call_socket = CallSocket(self._probe)
            except OSError:  # The process is out of file descriptors.
                return None
            self._sockets.add(call_socket)
            _all_sockets.add(call_socket)
        return call_socket

    def start_backoff(self) -> None:
        self._backoff_until = time.monotonic() + _BACKOFF_SECONDS

    def close(self) -> None:
        """Ends every socket that is open now."""
        with pool_lock:
            for call_socket in self._sockets:
                call_socket.shut_down()
            self.idle.clear()


def _close_inherited_sockets() -> None:
    """A forked child must neither use its parent's sockets nor keep them open."""
    for call_socket in _all_sockets:
        call_socket.socket.close()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_inherited_sockets)
