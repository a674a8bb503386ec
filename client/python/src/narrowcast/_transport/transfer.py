"""Moves the payloads of one call: inline in messages, staged through a region, or in place."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import grpc
import numpy as np

from .._arrays import ArraySpec, RawArray
from ..v1 import narrowcast_pb2 as pb
from . import wire
from .buffer_pool import BufferPool, PooledBuffer
from .connection import CallContext, Connection, SharedMemoryUnavailableError
from .region import Region
from .region_pool import RegionPool
from .traffic import Traffic

SMALL_PAYLOAD_BYTES = 64 << 10  # A smaller payload is faster inline than in a region.
# An RPC costs more in Python, where the 4 MiB chunks of the C++ SDK make a large call 35% slower.
_STAGED_CHUNK_BYTES = 8 << 20
_MAX_INLINE_CHUNK_BYTES = 4 << 20
_PAYLOAD_ALIGNMENT = 4096
_SLOT_PADDING_BYTES = 8 * _PAYLOAD_ALIGNMENT


class RegionPoolExhaustedError(Exception):
    """No staging region is available for this call. A later call may get one."""


class ChunkRequest(NamedTuple):
    """A request and its payloads, keyed by field path in the request or the response."""

    message: Any
    inputs: Mapping[str, RawArray]
    outputs: Mapping[str, RawArray]
    reduced_paths: Collection[str] = ()  # Outputs that keep the elementwise maximum.


class ChunkBuffers(NamedTuple):
    """A serialized request, and the outputs to copy after its response."""

    message: bytes
    request: ChunkRequest
    output_sources: dict[str, RawArray | None]  # A staging array, or None for an inline payload.


@dataclass
class Transfer:
    """Sends payloads inline, which works with any server."""

    connection: Connection
    region_pool: RegionPool
    context: CallContext
    inputs: Sequence[RawArray]
    output_specs: Sequence[ArraySpec]
    min_chunk_bytes: int  # The payload bytes of the smallest request into which the call divides.

    max_in_flight = 4

    def __post_init__(self) -> None:
        total_bytes = sum(array.nbytes for array in self.inputs)
        total_bytes += sum(spec.nbytes for spec in self.output_specs)
        # Chunks grow with the call, for as long as they still fill the pipeline twice.
        limit = min(self.connection.max_chunk_bytes, _MAX_INLINE_CHUNK_BYTES)
        preferred_bytes = min(total_bytes // (2 * self.max_in_flight), limit)
        # The payload of a request and its response together.
        self.chunk_bytes = max(self.connection.chunk_bytes, preferred_bytes)
        self.outputs: list[RawArray] = []
        self.output_buffers: list[PooledBuffer] = []
        self.traffic = Traffic()

    async def allocate_buffers(self) -> None:
        self.outputs = [self._allocate_private(spec) for spec in self.output_specs]

    def encode_chunk(self, request: ChunkRequest, chunk_index: int) -> ChunkBuffers:
        """At most `max_in_flight` chunks, with consecutive indices, may be in flight."""
        for array in (*request.inputs.values(), *request.outputs.values()):
            self.traffic.message_bytes += array.nbytes
        message = wire.encode_message(request.message, request.inputs)
        return ChunkBuffers(message, request, dict.fromkeys(request.outputs))

    def _allocate_private(self, spec: ArraySpec) -> RawArray:
        is_large = spec.nbytes >= SMALL_PAYLOAD_BYTES
        lease = self.region_pool.private_outputs.acquire(spec.nbytes) if is_large else None
        if lease is None:
            return np.empty(spec.shape, spec.dtype)
        self.output_buffers.append(lease[0])
        return spec.make_view(lease[1])


class SharedMemoryTransfer(Transfer):
    """Sends large payloads in regions. The server writes directly to the caller's outputs."""

    max_in_flight = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.context = replace(self.context, uses_shared_memory=True)
        self._min_shared_bytes = min(SMALL_PAYLOAD_BYTES, self.chunk_bytes // 2 + 1)
        self._region_ids: dict[Region, str] = {}
        self._acquired_regions: list[Region] = []
        self._slots: list[RawArray] = [np.empty(0, np.uint8)]

    async def allocate_buffers(self) -> None:
        """Raises SharedMemoryUnavailableError or RegionPoolExhaustedError to cause a fallback."""
        pool = self.region_pool
        for spec in self.output_specs:
            is_large = spec.nbytes >= self._min_shared_bytes
            memory = await self._acquire_region(pool.outputs, spec.nbytes) if is_large else None
            output = self._allocate_private(spec) if memory is None else spec.make_view(memory)
            self.outputs.append(output)
        self.output_buffers += self._acquired_regions
        # Inputs come second, because acquiring an output may evict the region of an input.
        for array in self.inputs:
            if region := pool.find_region(array.ctypes.data):
                await self._register_region(region)

        copy_sizes = [a.nbytes for a in (*self.inputs, *self.outputs) if not self._encode_slice(a)]
        max_bytes = self.connection.custom_chunk_bytes or _STAGED_CHUNK_BYTES
        is_single_chunk = sum(copy_sizes) <= max_bytes
        self.chunk_bytes = sys.maxsize if is_single_chunk else max_bytes
        if is_single_chunk and max(copy_sizes, default=0) < self._min_shared_bytes:
            return
        slot_bytes = min(sum(copy_sizes), max(max_bytes, self.min_chunk_bytes))
        slot_bytes += _SLOT_PADDING_BYTES - slot_bytes % _PAYLOAD_ALIGNMENT
        slot_count = 1 if is_single_chunk else self.max_in_flight
        staging = await self._acquire_region(pool.staging, slot_bytes * slot_count)
        if staging is None:
            raise RegionPoolExhaustedError
        self._slots = [staging[i * slot_bytes : (i + 1) * slot_bytes] for i in range(slot_count)]

    def encode_chunk(self, request: ChunkRequest, chunk_index: int) -> ChunkBuffers:
        free_space = self._slots[chunk_index % len(self._slots)]
        payloads: dict[str, RawArray | bytes] = {}
        output_sources: dict[str, RawArray | None] = {}

        def reserve_staging(array: RawArray) -> RawArray | None:
            nonlocal free_space
            if not self._min_shared_bytes <= array.nbytes <= free_space.size:
                self.traffic.message_bytes += array.nbytes
                return None
            self.traffic.staged_bytes += array.nbytes
            staged = ArraySpec(array.shape, array.itemsize).make_view(free_space)
            free_space = free_space[array.nbytes + -array.nbytes % _PAYLOAD_ALIGNMENT :]
            return staged

        for path, array in request.outputs.items():
            field = wire.get_output_slice_field(request.message, path)
            if path not in request.reduced_paths and (region_slice := self._encode_slice(array)):
                self.traffic.in_place_bytes += array.nbytes
                payloads[field] = region_slice
            elif (staged := output_sources.setdefault(path, reserve_staging(array))) is not None:
                payloads[field] = self._encode_slice(staged)
        for path, array in request.inputs.items():
            if region_slice := self._encode_slice(array):
                self.traffic.in_place_bytes += array.nbytes
                payloads[f"{path}_place"] = region_slice
            elif (staged := reserve_staging(array)) is not None:
                staged[...] = array
                payloads[f"{path}_place"] = self._encode_slice(staged)
            else:
                payloads[path] = array
        return ChunkBuffers(wire.encode_message(request.message, payloads), request, output_sources)

    def needs_backoff(self, error: SharedMemoryUnavailableError) -> bool:
        """True if registration failed or the call reached another replica; false on a restart."""
        if error.code != grpc.StatusCode.FAILED_PRECONDITION:
            return error.code is None and self.context.remaining_seconds > 0
        return all(map(Region.is_registered_as, self._region_ids, self._region_ids.values()))

    def retire_regions(self) -> None:
        """Prevents reuse of a failed call's regions, to which the server may still write."""
        self.region_pool.retire_regions(self._acquired_regions)

    async def _acquire_region(self, pool: BufferPool[Region], size: int) -> RawArray | None:
        """Returns the bytes of a registered region, or None if either side is out of memory."""
        try:
            lease = pool.acquire(size)
        except OSError:  # The process is out of file descriptors, or may not create a memfd.
            return None
        if lease is None or not await self._register_region(lease[0]):
            return None
        region, memory = lease
        if region.lacks_huge_pages(size):
            await self.connection.channel.run_task(lambda: region.collapse_huge_pages(size))
        self._acquired_regions.append(region)
        return memory

    async def _register_region(self, region: Region) -> bool:
        if region_id := await self.region_pool.register_region(self.context, region):
            self._region_ids[region] = region_id
        return bool(region_id)

    def _encode_slice(self, array: RawArray) -> bytes:
        """Returns the serialized pb.Place of `array`, or b"" if the server cannot access it."""
        if array.size and array.flags.c_contiguous and array.dtype.byteorder != ">":
            address = array.ctypes.data
            for region, region_id in self._region_ids.items():
                if 0 <= (offset := address - region.address) < region.size:
                    region_slice = pb.Place(region=region_id, offset=offset, length=array.nbytes)
                    return bytes(region_slice.SerializeToString())
        return b""
