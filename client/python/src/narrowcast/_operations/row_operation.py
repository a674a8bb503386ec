"""The checks and the chunking that PlanarLinear and Mlp share. Their rows are independent."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._arrays import ArraySpec, DenseTensor, RawArray
from .._error import make_invalid_argument
from .._transport.chunk_pipeline import Operation
from .._transport.transfer import ChunkRequest, Transfer
from .tiling import Tile, Tiling

EXPERT_INDEX_BYTES = 8
OTHER_FIELD_BYTES = 512  # A bound on the fields of a linear request other than its payloads.

Shape = tuple[int, ...]


class RowTooWideError(Exception):
    """The smallest request of a call, or its response, exceeds the server's message size."""


def check_weights(shape: Shape, parameter: str) -> None:
    if len(shape) not in (2, 3):
        message = f"{parameter} need the shape [out, in] or [experts, out, in], got {shape}"
        raise make_invalid_argument(message)
    if 0 in shape:
        raise make_invalid_argument(f"{parameter} must not be empty, got shape {shape}")


def check_activations(activations: Shape, weights: Shape) -> None:
    if activations[-1:] != weights[-1:]:
        raise make_invalid_argument(
            f"activations need the shape [..., {weights[-1]}] for weights of shape {weights}, "
            f"got {activations}"
        )


def check_experts(experts: DenseTensor | None, activations: Shape, weights: Shape) -> None:
    if (experts is None) != (len(weights) == 2):
        requirement = "provided" if experts is None else "omitted"
        raise make_invalid_argument(f"experts must be {requirement} for weights of shape {weights}")
    if experts is not None:
        row_count, shape = math.prod(activations[:-1]), experts.raw.shape
        if not shape or shape[:-1] not in ((row_count,), activations[:-1]):
            raise make_invalid_argument(f"experts needs the shape [{row_count}, k], got {shape}")


@dataclass
class RowOperation(Operation[RawArray]):
    """Tiles a [1, row count, outputs per row] grid, whose elements are output rows."""

    request: Any  # It has the dtype of each input, and is reused for each chunk.
    row_inputs: dict[str, RawArray]  # The tensors with one row per grid row, keyed by field.
    element_inputs: dict[str, RawArray]  # The tensors with one value per output row.
    constant_payloads: dict[str, RawArray]  # Biases and inline weights, which every chunk carries.
    output_spec: ArraySpec
    row_bytes: int  # The payload bytes of a chunk, per output row.
    inline_chunk_bytes: int | None = None  # Replaces the default chunk size for inline payloads.

    def __post_init__(self) -> None:
        self.method = self.request.DESCRIPTOR.name.removesuffix("Request")
        self.inputs = [
            *(self.row_inputs | self.element_inputs).values(),
            *self.constant_payloads.values(),
        ]
        self.output_specs = [self.output_spec]

    def get_min_chunk_bytes(self) -> int:
        return sum(self._get_min_payload_bytes())

    def _get_min_payload_bytes(self) -> tuple[int, int]:
        """Returns the payload bytes of the request for one output row, and of its response."""
        request_bytes = sum(rows.shape[1] * rows.itemsize for rows in self.row_inputs.values())
        request_bytes += sum(payload.nbytes for payload in self.constant_payloads.values())
        return request_bytes, self.output_spec.shape[2] * self.output_spec.itemsize

    def plan_passes(self, transfer: Transfer) -> Iterator[Tiling]:
        request_bytes, response_bytes = self._get_min_payload_bytes()
        message_bytes = max(request_bytes + OTHER_FIELD_BYTES, response_bytes)
        max_message_bytes = transfer.connection.info.limits.max_message_bytes
        if message_bytes > max_message_bytes and not transfer.context.uses_shared_memory:
            raise RowTooWideError(
                f"one row needs a message of {message_bytes} bytes, but the limit is "
                f"{max_message_bytes}"
            )
        chunk_bytes = None if transfer.context.uses_shared_memory else self.inline_chunk_bytes
        max_rows = (chunk_bytes or transfer.chunk_bytes) // self.row_bytes
        row_count, outputs_per_row, _ = self.output_spec.shape
        # The server copies expert indices, so they must fit in a message even if in a region.
        if "experts" in self.row_inputs or self.element_inputs:
            index_count = 1 if self.element_inputs else max(self.row_inputs["experts"].shape[1], 1)
            index_bytes = index_count * EXPERT_INDEX_BYTES
            max_rows = min(max_rows, transfer.connection.chunk_bytes // index_bytes)
        yield Tiling((1, row_count, outputs_per_row), max(max_rows, 1))

    def build_request(self, transfer: Transfer, tiling: Tiling, tile: Tile) -> ChunkRequest:
        slices = {field: rows[tile.rows] for field, rows in self.row_inputs.items()}
        slices |= {field: values[tile[1:]] for field, values in self.element_inputs.items()}
        inputs = {}
        for field, array in slices.items():
            getattr(self.request, field).shape[:] = array.shape
            inputs[f"{field}.data"] = array
        outputs = {"output.data": transfer.outputs[0][tile[1:]]}
        return ChunkRequest(self.request, inputs | self.constant_payloads, outputs)

    def make_result(self, outputs: list[RawArray]) -> RawArray:
        return outputs[0]
