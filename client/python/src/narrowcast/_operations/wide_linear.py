"""Divides the weights of a linear call whose single row or bias does not fit in a message."""

from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

from .._arrays import DenseTensor, RawArray, read_tensor
from .._error import make_invalid_argument
from .._quantized import Layout, Planes
from .._transport.connection import CallContext
from .._transport.transfer_dispatcher import TransferDispatcher
from .banks import Bank, make_bank_with_id
from .codecs import CastOperation
from .row_operation import OTHER_FIELD_BYTES
from .tiling import Tile, split_axis

_COLUMN_MULTIPLE = 32  # Every fixed block length divides it.
_F32_BYTES = 4

# Takes the activations, the weights, the bias and the output dtype.
Multiply = Callable[[DenseTensor, Bank, DenseTensor | None, str], Awaitable[RawArray]]


async def multiply_in_slices(
    dispatcher: TransferDispatcher,
    context: CallContext,
    multiply: Multiply,
    weights: tuple[Layout, Planes],
    affinity: str,
    activations: DenseTensor,
    bias: DenseTensor | None,
    dtype: str,
) -> RawArray:
    """Multiplies by each slice of `weights` as a separate bank.

    Each slice is a separate bank, so the last bits may differ from those of an undivided call. If
    the columns are sliced too, the f32 partial products are summed in f64 and rounded once to
    `dtype`.
    """
    connection, (layout, planes) = dispatcher.connection, weights
    matrix_count, row_count, column_count = layout.grid
    if bias is not None and bias.raw.shape != layout.shape[:-1]:
        message = f"bias needs the shape {layout.shape[:-1]}, got {bias.raw.shape}"
        raise make_invalid_argument(message)
    # A quarter of a request is reserved for the bias.
    max_message_bytes = connection.info.limits.max_message_bytes
    max_rows = max(max_message_bytes // 4 // (_F32_BYTES * matrix_count), 1)
    max_columns = (max_message_bytes * 3 // 4 - 2 * OTHER_FIELD_BYTES) // activations.raw.itemsize
    max_columns = max(max_columns // _COLUMN_MULTIPLE, 1) * _COLUMN_MULTIPLE
    column_ranges = split_axis(column_count, layout.block[1], max_columns)

    async def multiply_slice(rows: slice, columns: slice, slice_dtype: str) -> RawArray:
        tile = Tile(slice(0, matrix_count), rows, columns)
        shape = *layout.shape[:-2], *tile.shape[1:]
        slice_layout = Layout(connection.formats, layout.format.name, shape, layout.block)
        slice_planes = layout.slice_planes(planes, tile, "")
        make_bank = partial(make_bank_with_id, slice_layout, slice_planes, affinity)
        bank = await connection.channel.run_task(make_bank)
        slice_bias = bias._replace(raw=bias.raw[..., rows]) if bias and not columns.start else None
        slice_activations = activations._replace(raw=activations.raw[..., columns])
        return await multiply(slice_activations, bank, slice_bias, slice_dtype)

    async def multiply_rows(rows: slice) -> RawArray:
        if len(column_ranges) == 1:
            return await multiply_slice(rows, column_ranges[0], dtype)
        partials = [await multiply_slice(rows, columns, "f32") for columns in column_ranges]
        with np.errstate(invalid="ignore"):
            total = np.stack(partials).view(np.float32).sum(0, np.float64)
        rounding = CastOperation(connection, total, None, dtype)
        return read_tensor(await dispatcher.run_operation(context, rounding), "output").raw

    row_ranges = split_axis(row_count, layout.block[0], max_rows)
    return np.concatenate([await multiply_rows(rows) for rows in row_ranges], -1)
