"""Memory shared with a server on this host. The schema has the protocol at ShareRegionRequest."""

import ctypes
import functools
import math
import mmap
import os
import select
import socket
import sys
import weakref

from ..v1 import narrowcast_pb2 as pb
from .buffer_pool import PooledBuffer, pool_lock
from .socket_pool import is_server_socket

# Linux constants. Python builds for old systems, such as conda's, lack these and memfd_create.
_MFD_CLOEXEC_ALLOW_SEALING = 0x1 | 0x2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 0x2
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25

_HUGE_PAGE_BYTES = 2 << 20
_MAX_COLLAPSE_BYTES = 1 << 30  # Huge pages are committed immediately, even if never written.
_MAX_RESPONSE_BYTES = 4096

_all_regions: "weakref.WeakSet[Region]" = weakref.WeakSet()


@functools.cache
def _load_libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return libc


def _check_result(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _map_memory(address: int, size: int, flags: int, fd: int) -> int:
    """An `fd` of -1 only reserves the address range."""
    protection = 0 if fd == -1 else mmap.PROT_READ | mmap.PROT_WRITE
    return _check_result(_load_libc().mmap(address, size, protection, flags, fd, 0))


def supports_regions(info: pb.GetInfoResponse) -> bool:
    has_socket = is_server_socket(info.region_socket)
    return has_socket and sys.platform == "linux" and hasattr(_load_libc(), "memfd_create")


class Region(PooledBuffer):
    """A mapped memfd, with an `id` while it is registered. The constructor may raise OSError."""

    def __init__(self, size: int) -> None:
        libc = _load_libc()
        self._memfd = _check_result(libc.memfd_create(b"narrowcast", _MFD_CLOEXEC_ALLOW_SEALING))
        self._close_memfd = weakref.finalize(self, os.close, self._memfd)
        os.ftruncate(self._memfd, size)
        _check_result(libc.fcntl(self._memfd, _F_ADD_SEALS, _F_SEAL_SHRINK))
        # Huge pages need an address that is aligned to their size.
        reserved_bytes = size + _HUGE_PAGE_BYTES
        start = _map_memory(0, reserved_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        # The mapping outlives interpreter exit, because other exit handlers may read its arrays.
        weakref.finalize(self, libc.munmap, start, reserved_bytes).atexit = False
        address = start + -start % _HUGE_PAGE_BYTES
        _map_memory(address, size, mmap.MAP_SHARED | _MAP_FIXED, self._memfd)
        super().__init__(address, size)
        self._collapsed_bytes = 0
        self.id = ""
        self._close_socket: weakref.finalize[[int], Region] | None = None
        with pool_lock:
            _all_regions.add(self)

    @property
    def is_caller_owned(self) -> bool:
        return self.caller_owned_since < math.inf and not self.is_idle

    def lacks_huge_pages(self, size: int) -> bool:
        return min(size, _MAX_COLLAPSE_BYTES) >= self._collapsed_bytes + _HUGE_PAGE_BYTES

    def collapse_huge_pages(self, size: int) -> None:
        """Requests huge pages, on which kernels run faster, for the first `size` bytes."""
        start = self._collapsed_bytes
        while self.lacks_huge_pages(size):
            # MADV_COLLAPSE skips a range with no resident page, so one byte is read first.
            ctypes.string_at(self.address + self._collapsed_bytes, 1)
            self._collapsed_bytes += _HUGE_PAGE_BYTES
        _load_libc().madvise(self.address + start, self._collapsed_bytes - start, _MADV_COLLAPSE)

    def register(self, info: pb.GetInfoResponse, timeout: float) -> None:
        """`id` stays empty if the server rejects the region. Raises OSError if unreachable."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(timeout)
            connection.connect("\0" + info.region_socket)
            request = pb.ShareRegionRequest(key=info.region_key).SerializeToString()
            with pool_lock:  # `retire` closes the memfd, and its number can then be reused.
                if self.is_retired:
                    return
                socket.send_fds(connection, [request], [self._memfd])
            region_id = pb.ShareRegionResponse.FromString(connection.recv(_MAX_RESPONSE_BYTES)).id
            with pool_lock:
                if region_id and not self.id and not self.is_retired:
                    self.id, self._socket_fd = region_id, connection.detach()
                    self._close_socket = weakref.finalize(self, os.close, self._socket_fd)

    def is_registered_as(self, region_id: str) -> bool:
        """The socket becomes readable when the server closes it."""
        with pool_lock:
            poller = select.poll()
            poller.register(self._socket_fd, select.POLLIN)
            return self.id == region_id and not poller.poll(0)

    def unregister_if_expired(self) -> None:
        """A server ends a registration when the region has been idle, and when it exits."""
        with pool_lock:
            if self.id and not self.is_registered_as(self.id):
                self.unregister()

    def unregister(self) -> None:
        """The server unmaps the region after the calls that use it have finished."""
        with pool_lock:
            self.id = ""
            if self._close_socket is not None:
                self._close_socket()

    def mark_caller_owned(self) -> None:
        with pool_lock:
            super().mark_caller_owned()
            if self.is_retired:
                self.retire()

    def retire(self) -> None:
        """Also remaps a caller-owned region as private, copy-on-write memory."""
        with pool_lock:
            super().retire()
            self.unregister()
            if self.is_caller_owned and self._close_memfd.alive:
                _map_memory(self.address, self.size, mmap.MAP_PRIVATE | _MAP_FIXED, self._memfd)
                self._close_memfd()


def _prepare_fork() -> None:
    """Makes caller-owned regions private, so that neither process sees the other's writes."""
    pool_lock.acquire()
    for region in _all_regions:
        if region.is_caller_owned:
            region.retire()


def _reset_child() -> None:
    """Closes the inherited sockets, so that a child cannot keep a region registered."""
    pool_lock.release()
    for region in _all_regions:
        region.unregister()


if sys.platform == "linux":
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=pool_lock.release, after_in_child=_reset_child
    )
