"""Quantized tensors and the shapes of their planes, derived from the server's format table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ._arrays import Array, ArraySpec, RawArray, read_exact_f32, read_tensor, to_array
from ._error import make_invalid_argument, make_unknown_name_error, require_integers
from ._operations.tiling import Tile, Tiling
from .v1 import narrowcast_pb2 as pb

_MAX_BLOCK_DIMENSION = 2**31 - 1
_UNIT_ELEMENTS = 32  # Chunk sizes are multiples of this, so that no fixed-size block is split.

# Arrays of shape [matrices, rows, cols], keyed by QuantizedTensor field, in a bank id's hash order.
Planes = dict[str, RawArray]
Formats = Mapping[str, pb.FormatInfo]


@dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor in a scaled format.

    Attributes:
        format: The format's name, such as "block_fp8".
        shape: The shape in elements. Leading axes index a stack of matrices.
        data: The codes, as uint8. FP4 packs two per byte. It is None after `scales_only`.
        scales: One scale per block, as uint8 or float32.
        block: The rows and columns that share a scale, or None for the format's default.
        global_scale: One float32 per matrix, in a format that has global scales.
        hessian_fallback: After the rule "calibrated", the value of `Hessian.fallback`.
    """

    format: str
    shape: tuple[int, ...]
    data: Array = field(repr=False)
    scales: Array = field(repr=False)
    block: tuple[int, int] | None = None
    global_scale: Array | None = None
    hessian_fallback: str = ""


class Layout:
    """A format, shape and block, validated as far as tiling requires. The server does the rest."""

    def __init__(
        self, formats: Formats, format: str, shape: Sequence[int], block: Sequence[int] | None
    ) -> None:
        if not isinstance(format, str) or format not in formats:
            raise make_unknown_name_error("format", format, formats)
        self.format = info = formats[format]
        self.shape = shape = require_integers(shape, "shape")
        if not shape or min(shape) < 0:
            message = f"shape needs at least one axis and no negative dimension, got {shape}"
            raise make_invalid_argument(message)
        block = (info.block.rows, info.block.cols) if block is None else block
        dimensions = require_integers(block, "block")
        if len(dimensions) != 2 or not all(1 <= n <= _MAX_BLOCK_DIMENSION for n in dimensions):
            message = f"block needs two dimensions from 1 to {_MAX_BLOCK_DIMENSION}, got {block}"
            raise make_invalid_argument(message)
        self.block = dimensions[0], dimensions[1]
        rows, cols = (1, *shape)[-2:]
        if info.codes_per_byte > 1 and cols % info.block.cols:
            raise make_invalid_argument(
                f"shape: {info.name} needs a column count that is a multiple of "
                f"{info.block.cols}, got {cols}; pad the rows or use block_fp8"
            )
        self.grid = math.prod(shape[:-2]), rows, cols
        # For each plane, the [rows, cols] of elements that one entry covers, and its dtype.
        self._planes = {"scales": (self.block, info.scale)}
        self._planes["data"] = (1, info.codes_per_byte), info.element
        if info.has_global_scale:
            self._planes = {"global_scale": ((rows, cols), "f32"), **self._planes}

    def slice_planes(self, planes: Planes, tile: Tile, prefix: str) -> Planes:
        """Returns the slice of each plane that `tile` covers, keyed by `prefix` plus its name."""
        return {prefix + name: raw[self._map_tile(name, tile)] for name, raw in planes.items()}

    def make_tiling(self, chunk_bytes: int, itemsize: int, keep_blocks: bool = False) -> Tiling:
        """The dense and quantized bytes of each tile together fit in `chunk_bytes`."""
        max_elements = _UNIT_ELEMENTS * max(chunk_bytes // self._get_unit_bytes(itemsize), 1)
        return Tiling(self.grid, max_elements, self.block, keep_blocks)

    def get_row_bytes(self, itemsize: int) -> int:
        """Returns the smallest `chunk_bytes` for which `make_tiling` needs to split no row."""
        return max(-(-self.grid[2] // _UNIT_ELEMENTS), 1) * self._get_unit_bytes(itemsize)

    def make_header(self, shape: Sequence[int] | None = None) -> pb.QuantizedTensor:
        block = pb.Block(rows=self.block[0], cols=self.block[1])
        return pb.QuantizedTensor(format=self.format.name, shape=shape or self.shape, block=block)

    def read_plane(self, name: str, array: Array) -> RawArray:
        """Accepts `array` in the plane's public shape, or flattened."""
        format = self.format.name
        if name not in self._planes:
            raise make_invalid_argument(f"{name} does not apply to {format}")
        if array is None:
            raise make_invalid_argument(f"{name} must be provided for {format}")
        dtype = self._planes[name][1]
        tensor = (read_exact_f32 if name == "global_scale" else read_tensor)(array, name)
        if name == "data" and self.format.codes_per_byte > 1:
            dtype = "float4_e2m1fn_x2"
        allowed = ["f32"] if dtype == "f32" else ["u8", "i8", dtype]
        if tensor.dtype not in allowed:
            message = f"{name} must be {allowed[0]} for {format}, got {tensor.dtype}"
            raise make_invalid_argument(message)
        grid_shape, public_shape = self._get_shapes(name)
        if tensor.raw.shape not in (public_shape, (math.prod(public_shape),)):
            raise make_invalid_argument(
                f"{name} needs the shape {public_shape} for {format} of shape {self.shape} "
                f"in blocks of {self.block}, got {tensor.raw.shape}"
            )
        return tensor.raw.reshape(grid_shape)

    @classmethod
    def read_quantized(cls, formats: Formats, q: Quantized) -> tuple[Self, Planes]:
        if not isinstance(q, Quantized):
            raise make_invalid_argument(f"expected a Quantized, got {type(q).__name__}")
        layout = cls(formats, q.format, q.shape, q.block)
        if q.global_scale is not None and not layout.format.has_global_scale:
            raise make_invalid_argument(f"global_scale does not apply to {q.format}")
        return layout, {name: layout.read_plane(name, getattr(q, name)) for name in layout._planes}

    def make_plane_specs(self) -> dict[str, ArraySpec]:
        return {
            name: ArraySpec(self._get_shapes(name)[0], 4 if dtype == "f32" else 1)
            for name, (_, dtype) in self._planes.items()
        }

    def make_quantized(self, planes: Planes, device: Any, hessian_fallback: str) -> Quantized:
        arrays: dict[str, Array] = {"data": None, "hessian_fallback": hessian_fallback}
        for name, raw in planes.items():
            dtype = "f32" if raw.itemsize == 4 else "u8"
            arrays[name] = to_array(raw.reshape(self._get_shapes(name)[1]), dtype, device)
        return Quantized(self.format.name, self.shape, block=self.block, **arrays)

    def _get_unit_bytes(self, itemsize: int) -> int:
        scale_count = -(-_UNIT_ELEMENTS // min(max(self.grid[2], 1), self.block[1]))
        scale_bytes = (4 if self.format.scale == "f32" else 1) + 4 * self.format.has_global_scale
        code_bytes: int = _UNIT_ELEMENTS // self.format.codes_per_byte
        return int(_UNIT_ELEMENTS * itemsize + code_bytes + scale_count * scale_bytes)

    def _map_tile(self, name: str, tile: Tile) -> Tile:
        """Converts `tile` from element coordinates to those of the plane `name`."""
        if name == "global_scale":
            return Tile(tile.matrices, slice(0, 1), slice(0, 1))
        return tile.downscale(*self._planes[name][0])

    def _get_shapes(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns a plane's [matrices, rows, cols] shape and its public shape."""
        grid_shape = self._map_tile(name, Tile(*map(slice, (0, 0, 0), self.grid))).shape
        if name == "global_scale":
            return grid_shape, self.shape[:-2]
        return grid_shape, self.shape[:-2] + grid_shape[-min(len(self.shape), 2) :]
