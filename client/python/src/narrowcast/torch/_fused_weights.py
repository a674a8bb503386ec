"""The weights of one or more layers in one bank."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._client import Client
from .._operations.banks import Bank
from .._quantized import Quantized
from ._remote_weights import RemoteWeights, read_matrix

_MAX_BYTES_COPY = 1 << 20


def get_row_offsets(row_counts: Sequence[int], block_rows: int) -> list[int]:
    """Returns the first row of each layer in a fused bank, aligned to a block boundary."""
    return [0, *itertools.accumulate(count + -count % block_rows for count in row_counts[:-1])]


def _copy_bits(x: torch.Tensor) -> Any:
    """Returns bytes for a host tensor, which compare fastest, and integers for any other."""
    if x.is_cpu and x.is_contiguous() and not x.is_neg() and x.nbytes < _MAX_BYTES_COPY:
        return ctypes.string_at(x.data_ptr(), x.nbytes)
    return x.resolve_neg().view(torch.int32 if x.element_size() == 4 else torch.int16).clone()


def _are_same_bits(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    return bool(first == second if type(first) is bytes else torch.equal(first, second))


class _CachedProduct(NamedTuple):
    input_bits: Any
    key: tuple[Any, ...]  # The input's metadata and the output dtype.
    pending_outputs: dict[int, torch.Tensor]  # The outputs that no layer has consumed yet.


class FusedWeights(RemoteWeights):
    """The weights of one layer, or of several that take the same input, in one bank.

    The first layer to be called computes the product for all. Another layer reuses its columns of
    that product only if its input is bitwise equal, so call order never changes a result.
    """

    def __init__(
        self,
        client: Client,
        bank: Bank,
        row_counts: Sequence[int],
        quantized: Quantized | None = None,
    ) -> None:
        super().__init__(client)
        self.bank = bank
        self.row_counts = list(row_counts)
        self._row_offsets = get_row_offsets(row_counts, bank.block[0])
        self._quantized = quantized
        # Each layer's rows, followed by the padding before the next layer.
        ends = [*self._row_offsets[1:], bank.shape[0]]
        self._split_sizes = [
            size
            for offset, count, end in zip(self._row_offsets, row_counts, ends, strict=True)
            for size in (count, end - offset - count)
        ]
        self._cache: _CachedProduct | None = None
        self._dense_weights: dict[int, torch.Tensor] = {}

    def multiply(self, x: torch.Tensor, layer_index: int, dtype: str | None) -> torch.Tensor:
        if len(self.row_counts) == 1:
            output: torch.Tensor = self.client.linear(x, self.bank, dtype=dtype)
            return output
        cached, key, bits = self._cache, (x.dtype, x.shape, x.device, dtype), _copy_bits(x)
        if cached and cached.key == key and _are_same_bits(cached.input_bits, bits):
            y = cached.pending_outputs.pop(layer_index, None)
            if y is not None:
                if not cached.pending_outputs:
                    self._cache = None
                return y
        product = self.client.linear(x, self.bank, dtype=dtype)
        # The slices are copies, because autograd rejects in-place writes to sibling views.
        outputs = dict(enumerate(torch.split_with_sizes_copy(product, self._split_sizes, -1)[::2]))
        y = outputs.pop(layer_index)
        self._cache = _CachedProduct(bits, key, outputs)
        return y

    def dequantize(self, layer_index: int) -> torch.Tensor:
        """Returns one layer's weights as f32 on the CPU."""
        if self._quantized is None:
            values = read_matrix(self.client, self.bank)
        else:
            values = torch.as_tensor(self.client.dequantize(self._quantized)).cpu()
        return self._slice_layer(values, 0, layer_index)

    def get_dense_weight(self, layer_index: int) -> torch.Tensor:
        """Returns the cached result of `dequantize`, which the caller must not modify."""
        if layer_index not in self._dense_weights:
            with torch.inference_mode(False):
                self._dense_weights[layer_index] = self.dequantize(layer_index).contiguous()
        return self._dense_weights[layer_index]

    def _slice_layer(self, tensor: torch.Tensor, dim: int, layer_index: int) -> torch.Tensor:
        return tensor.narrow_copy(dim, self._row_offsets[layer_index], self.row_counts[layer_index])
