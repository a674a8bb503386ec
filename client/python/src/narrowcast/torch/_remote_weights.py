"""Immutable objects that refer to banks, which layers, their copies and captured graphs share."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

import torch

from .._client import Client
from .._operations.banks import Bank
from .._quantized import Quantized
from ._formula import Formula

_IDENTITY_ROWS = 256


class RemoteWeights:
    def __init__(self, client: Client) -> None:
        self.client = client

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an offloaded layer holds a connection, which cannot be pickled; save the model's "
            "state_dict(), which has the dequantized weights"
        )


def read_matrix(client: Client, bank: Bank, expert: int | None = None) -> torch.Tensor:
    """Returns a bank's matrix as f32.

    No RPC returns a bank's codes, but its product with the identity matrix is exact.
    """
    cols, column_blocks = bank.shape[-1], []
    for column_indices in torch.arange(cols, device="cpu").split(_IDENTITY_ROWS):
        identity = torch.nn.functional.one_hot(column_indices, cols).float()
        experts = None if expert is None else torch.full_like(column_indices[:, None], expert)
        column_blocks.append(client.linear(identity, bank, experts=experts).flatten(1).T)
    return torch.cat(column_blocks, 1)


class ExpertStack(RemoteWeights):
    """One projection of all experts of a layer, in a bank of shape `[experts, out, in]`."""

    def __init__(self, client: Client, bank: Bank, quantized: Quantized | None = None) -> None:
        super().__init__(client)
        self.bank, self._quantized = bank, quantized

    def dequantize_expert(self, expert: int) -> torch.Tensor:
        """Returns one matrix as f32 on the CPU."""
        q = self._quantized
        if q is None:
            return read_matrix(self.client, self.bank, expert)
        global_scale = None if q.global_scale is None else q.global_scale[expert]
        planes = q.data[expert], q.scales[expert]
        matrix = Quantized(q.format, q.shape[1:], *planes, q.block, global_scale)
        return torch.as_tensor(self.client.dequantize(matrix))

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        """Returns all matrices on the CPU."""
        result = torch.empty(self.bank.shape, dtype=dtype, device="cpu")
        for expert, matrix in enumerate(result):
            matrix.copy_(self.dequantize_expert(expert))
        return result


class MlpCall(RemoteWeights):
    """The arguments of `Client.mlp` that are the same in every call of one layer."""

    def __init__(self, client: Client, formula: Formula, banks: Mapping[str, Bank]) -> None:
        super().__init__(client)
        self._arguments: dict[str, Any] = formula.get_arguments() | dict(banks)

    def compute(self, x: torch.Tensor, **arguments: Any) -> torch.Tensor:
        output: torch.Tensor = self.client.mlp(x, **self._arguments, **arguments)
        return output
