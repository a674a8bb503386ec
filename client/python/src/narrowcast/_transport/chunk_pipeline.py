"""The interface of a chunked operation, and the pipeline that keeps its requests in flight."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from .._arrays import ArraySpec, RawArray
from .._error import Error
from .._operations.tiling import Tile, Tiling
from ..v1 import narrowcast_pb2 as pb
from .transfer import ChunkBuffers, ChunkRequest, Transfer
from .wire import decode_payload

ResultT = TypeVar("ResultT", covariant=True)


class Operation(Protocol[ResultT]):
    """A compute call that sends one independent request for each tile of a tensor."""

    method: str
    min_error_priority: ClassVar[int] = 1  # The lowest value that its element errors can have.
    inputs: list[RawArray]
    output_specs: list[ArraySpec]

    def get_min_chunk_bytes(self) -> int:
        """Returns the payload bytes of the smallest request, if they can exceed a chunk's."""
        return 0

    def plan_passes(self, transfer: Transfer) -> Iterator[Tiling]:
        """Yields each pass's tiling, and resumes after that pass. A fallback calls it again."""

    def build_request(self, transfer: Transfer, tiling: Tiling, tile: Tile) -> ChunkRequest: ...

    def handle_response(self, buffers: ChunkBuffers, response: bytes) -> None:
        response_type = getattr(pb, f"{self.method}Response")
        for path, source in buffers.output_sources.items():
            output = buffers.request.outputs[path]
            if source is None:
                source = decode_payload(response, response_type, path, output)
            is_reduced = path in buffers.request.reduced_paths
            output[...] = np.maximum(output, source) if is_reduced else source

    def make_result(self, outputs: list[RawArray]) -> ResultT: ...


@dataclass
class ChunkPipeline:
    transfer: Transfer
    operation: Operation[Any]

    async def run_pass(self, tiling: Tiling) -> None:
        """If several chunks have invalid elements, raises the error of an unchunked call."""
        transfer, operation = self.transfer, self.operation
        connection, context, method = transfer.connection, transfer.context, operation.method
        if tiling.is_single_tile:  # A blocking RPC has lower latency than a future.
            request = operation.build_request(transfer, tiling, tiling.tiles[0])
            buffers = transfer.encode_chunk(request, 0)
            if context.uses_shared_memory:
                response = await connection.call_unary(context, method, buffers.message)
            else:
                size = sum(output.nbytes for output in request.outputs.values())
                response = await connection.call_inline(
                    context, method, buffers.message, size, False
                )
            return operation.handle_response(buffers, response)

        in_flight: deque[tuple[ChunkBuffers, Any]] = deque()
        first_error: Error | None = None
        first_error_key, next_index = (math.inf, math.inf), 0
        try:
            while True:
                while next_index < len(tiling.tiles) and len(in_flight) < transfer.max_in_flight:
                    tile = tiling.tiles[next_index]
                    min_error_key = operation.min_error_priority, tiling.get_first_index(tile)
                    if min_error_key >= first_error_key:
                        break  # No remaining chunk can have an error that precedes `first_error`.
                    request = operation.build_request(transfer, tiling, tile)
                    buffers = transfer.encode_chunk(request, next_index)
                    call = connection.start_call(context, method, buffers.message)
                    in_flight.append((buffers, call))
                    next_index += 1
                if not in_flight:
                    break
                buffers, call = in_flight[0]
                try:
                    response = await connection.call_unary(context, method, buffers.message, call)
                    operation.handle_response(buffers, response)
                except Error as error:
                    if error.index is None:
                        raise
                    if (error._priority, error.index) < first_error_key:
                        first_error, first_error_key = error, (error._priority, error.index)
                in_flight.popleft()
        finally:
            for _, call in in_flight:
                if call is not None:
                    call.cancel()
        if first_error:
            raise first_error
