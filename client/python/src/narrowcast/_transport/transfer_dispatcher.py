"""Selects shared memory or inline payloads for each compute call."""

import grpc

from .._error import Error
from .buffer_pool import pool_lock
from .chunk_pipeline import ChunkPipeline, Operation, ResultT
from .connection import CallContext, Connection, SharedMemoryUnavailableError
from .region_pool import RegionPool
from .transfer import RegionPoolExhaustedError, SharedMemoryTransfer, Transfer

_MIN_SHARED_BYTES = 256 << 10


class TransferDispatcher:
    def __init__(self, connection: Connection, shared_memory: bool) -> None:
        self.connection = connection
        self.region_pool = RegionPool(connection, shared_memory)

    async def run_operation(self, context: CallContext, operation: Operation[ResultT]) -> ResultT:
        """If shared memory fails, repeats the entire operation with inline payloads."""
        inputs, output_specs = operation.inputs, operation.output_specs
        total_bytes = sum(a.nbytes for a in inputs) + sum(spec.nbytes for spec in output_specs)
        min_chunk_bytes, pool = operation.get_min_chunk_bytes(), self.region_pool
        arguments = self.connection, pool, context, inputs, output_specs, min_chunk_bytes
        if total_bytes < _MIN_SHARED_BYTES or not pool.is_active:
            return await self._run_transfer(Transfer(*arguments), operation)
        transfer = SharedMemoryTransfer(*arguments)
        try:
            return await self._run_transfer(transfer, operation)
        except BaseException as error:
            if isinstance(error, SharedMemoryUnavailableError):
                pool.record_failure(transfer.needs_backoff(error))
            transfer.retire_regions()
            if not isinstance(error, SharedMemoryUnavailableError | RegionPoolExhaustedError):
                raise
        del transfer  # Its outputs are freed before the next ones are allocated.
        try:
            return await self._run_transfer(Transfer(*arguments), operation)
        except Error as error:
            if error.code == grpc.StatusCode.FAILED_PRECONDITION:  # The regions were not the cause.
                pool.clear_backoff()
            raise

    async def _run_transfer(self, transfer: Transfer, operation: Operation[ResultT]) -> ResultT:
        await transfer.allocate_buffers()
        for tiling in operation.plan_passes(transfer):
            await ChunkPipeline(transfer, operation).run_pass(tiling)
        for buffer in transfer.output_buffers:
            buffer.mark_caller_owned()
        traffic = self.connection.traffic
        with pool_lock:
            traffic.message_bytes += transfer.traffic.message_bytes
            traffic.staged_bytes += transfer.traffic.staged_bytes
            traffic.in_place_bytes += transfer.traffic.in_place_bytes
        return operation.make_result(transfer.outputs)
