"""The Quantize, Dequantize and Cast operations. Each constructor validates its arguments."""

from collections.abc import Iterator
from typing import Any

from .._arrays import Array, ArraySpec, DenseTensor, RawArray, get_device, read_tensor, to_array
from .._error import make_invalid_argument
from .._quantized import Layout, Quantized
from .._transport.chunk_pipeline import Operation
from .._transport.connection import Connection
from .._transport.transfer import ChunkBuffers, ChunkRequest, Transfer
from .._transport.wire import decode_string, write_spec
from ..v1 import narrowcast_pb2 as pb
from .hessians import CALIBRATED_RULE, Hessian
from .tiling import Tile, Tiling

# The server reads a whole factored Hessian for each chunk, so smaller chunks are slower.
_CALIBRATED_CHUNK_ROWS = 512


class QuantizeOperation(Operation[Quantized]):
    """Scales that span chunks are max-reduced in a separate pass, and sent with later passes."""

    method = "Quantize"
    min_error_priority = 0

    def __init__(
        self,
        connection: Connection,
        tensor: DenseTensor,
        layout: Layout,
        options: pb.QuantizeRequest,
        hessian: Hessian | DenseTensor | None,
        **arrays: Array,
    ) -> None:
        """`hessian` is resident, or a diagonal. `options` then has no rule."""
        scales = {name: layout.read_plane(name, a) for name, a in arrays.items() if a is not None}
        if "scales" in scales and options.scales_only:
            raise make_invalid_argument("scales_only and scales are mutually exclusive; omit one")
        if scales.keys() == {"scales"} and layout.format.has_global_scale:
            raise make_invalid_argument(f"scales for {options.format} also need their global_scale")
        self._tensor, self._layout, self._options, self._scales = tensor, layout, options, scales
        self._specs = layout.make_plane_specs()
        if options.scales_only:
            del self._specs["data"]
        self.inputs = [tensor.raw.reshape(layout.grid), *scales.values()]
        self.output_specs = list(self._specs.values())
        self._hessian, self._hessian_fallback, self._min_chunk_bytes = hessian, "", 0
        if hessian is not None:  # A row is never split.
            row_bytes = layout.get_row_bytes(tensor.raw.itemsize)
            row_count = connection.info.limits.max_message_bytes * 3 // 4 // row_bytes
            if connection.custom_chunk_bytes or not isinstance(hessian, Hessian):
                row_count = 1
            self._min_chunk_bytes = min(max(row_count, 1), _CALIBRATED_CHUNK_ROWS) * row_bytes

    def get_min_chunk_bytes(self) -> int:
        return self._min_chunk_bytes

    def plan_passes(self, transfer: Transfer) -> Iterator[Tiling]:
        planes = dict(zip(self._specs, transfer.outputs, strict=True))
        keep_blocks = "scales" not in self._scales and self._hessian is None
        chunk_bytes = max(transfer.chunk_bytes, self._min_chunk_bytes)
        tiling = self._layout.make_tiling(chunk_bytes, self._tensor.raw.itemsize, keep_blocks)
        self._known_scales = dict(self._scales)
        # Every response has all scale planes, including those that its request supplied.
        self._outputs = {name: plane for name, plane in planes.items() if name != "data"}
        spans_chunks = {"global_scale": tiling.splits_matrices, "scales": tiling.splits_blocks}
        for name in self._outputs:
            if spans_chunks[name] and name not in self._known_scales:
                planes[name].fill(0)
                self._reduced_paths = [f"output.{name}"]
                yield tiling
                self._known_scales[name] = planes[name].copy()  # Inputs must not overlap outputs.
        if planes.keys() - self._known_scales.keys():
            self._outputs, self._reduced_paths = planes, []
            yield tiling

    def build_request(self, transfer: Transfer, tiling: Tiling, tile: Tile) -> ChunkRequest:
        shape = self._layout.shape if tiling.is_single_tile else tile.shape
        header = pb.Tensor(dtype=self._tensor.dtype, shape=shape)
        request = pb.QuantizeRequest(input=header, origin=tiling.make_origin(tile))
        request.MergeFrom(self._options)
        request.scales_only = "data" not in self._outputs
        scales = self._layout.slice_planes(self._known_scales, tile, "")
        inputs = {"input.data": self.inputs[0][tile], **scales}
        # The scales that span chunks are those of the default rule, which the earlier passes use.
        if self._hessian is not None and not request.scales_only:
            request.rule = CALIBRATED_RULE
            if isinstance(self._hessian, Hessian):
                request.hessian = self._hessian.id
            else:
                write_spec(request, "hessian_diagonal", "f32", self._hessian.raw.shape)
                inputs["hessian_diagonal.data"] = self._hessian.raw
        outputs = self._layout.slice_planes(self._outputs, tile, "output.")
        return ChunkRequest(request, inputs, outputs, self._reduced_paths)

    def handle_response(self, buffers: ChunkBuffers, response: bytes) -> None:
        super().handle_response(buffers, response)
        if self._hessian is not None:
            self._hessian_fallback = decode_string(
                response, pb.QuantizeResponse, "hessian_fallback"
            )

    def make_result(self, outputs: list[RawArray]) -> Quantized:
        planes = dict(zip(self._specs, outputs, strict=True))
        return self._layout.make_quantized(planes, self._tensor.device, self._hessian_fallback)


class DequantizeOperation(Operation[Array]):
    method = "Dequantize"

    def __init__(self, connection: Connection, q: Quantized, dtype: str) -> None:
        self._layout, self._planes = Layout.read_quantized(connection.formats, q)
        self._dtype, self._device = dtype, get_device(q.data)
        self.inputs = list(self._planes.values())
        self.output_specs = [ArraySpec(self._layout.grid, connection.get_itemsize(dtype, "dtype"))]

    def plan_passes(self, transfer: Transfer) -> Iterator[Tiling]:
        yield self._layout.make_tiling(transfer.chunk_bytes, self.output_specs[0].itemsize)

    def build_request(self, transfer: Transfer, tiling: Tiling, tile: Tile) -> ChunkRequest:
        header = self._layout.make_header(None if tiling.is_single_tile else tile.shape)
        origin = tiling.make_origin(tile)
        request = pb.DequantizeRequest(input=header, dtype=self._dtype, origin=origin)
        inputs = self._layout.slice_planes(self._planes, tile, "input.")
        return ChunkRequest(request, inputs, {"output.data": transfer.outputs[0][tile]})

    def make_result(self, outputs: list[RawArray]) -> Array:
        return to_array(outputs[0].reshape(self._layout.shape), self._dtype, self._device)


class CastOperation(Operation[Array]):
    method = "Cast"

    def __init__(
        self, connection: Connection, array: Array, source: str | None, dtype: str, **options: Any
    ) -> None:
        storage, raw, _ = self._tensor = read_tensor(array, "input")
        if options.get("bitcast") and storage.startswith("uint"):  # The server has only u8.
            storage = f"i{8 * raw.itemsize}"
        source, parameter = (storage, "the input's dtype") if source is None else (source, "source")
        itemsize = connection.get_itemsize(source, parameter)
        holds_codes = storage.startswith(("i", "u")) or (storage, source) == ("f32", "tf32")
        if raw.itemsize != itemsize or not (holds_codes or storage == source):
            message = f"source={source!r} needs its codes as uint{8 * itemsize}, got {storage}"
            raise make_invalid_argument(message)
        self._source, self._grid = source, (1, 1, raw.size)
        self.inputs = [raw.reshape(self._grid)]
        self.output_specs = [ArraySpec(self._grid, connection.get_itemsize(dtype, "dtype"))]
        self._options = pb.CastRequest(dtype=dtype, **options)

    def plan_passes(self, transfer: Transfer) -> Iterator[Tiling]:
        element_bytes = self.inputs[0].itemsize + self.output_specs[0].itemsize
        yield Tiling(self._grid, max(transfer.chunk_bytes // element_bytes, 1))

    def build_request(self, transfer: Transfer, tiling: Tiling, tile: Tile) -> ChunkRequest:
        header = pb.Tensor(dtype=self._source, shape=tile.shape[2:])
        request = pb.CastRequest(input=header, origin=pb.Origin(first=tiling.get_first_index(tile)))
        request.MergeFrom(self._options)
        inputs = {"input.data": self.inputs[0][tile]}
        return ChunkRequest(request, inputs, {"output.data": transfer.outputs[0][tile]})

    def make_result(self, outputs: list[RawArray]) -> Array:
        _, raw, device = self._tensor
        return to_array(outputs[0].reshape(raw.shape), self._options.dtype, device)
