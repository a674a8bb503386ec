"""A Linear module whose weights are on a server."""

from collections.abc import Callable

import torch

from .._client import Client
from .._error import make_invalid_argument
from .._operations.banks import Bank
from .._quantized import Quantized
from . import _operators
from ._frozen_module import FrozenModule
from ._fused_weights import FusedWeights
from ._read_only_weight import CompiledWeight, ReadOnlyWeight, StateDictWeight


class RemoteLinear(FrozenModule, torch.nn.Linear):
    """A `torch.nn.Linear` whose weights are frozen, quantized and on a server.

    The input is f32, bf16 or f16, on any device, and the output matches it. Gradients flow to the
    input and the bias. `state_dict` has the dequantized weights, under the usual key.

    Args:
        weights: `[out, in]`: a Quantized to upload, a Bank, or a name in the server's --weights.
        bias: It stays in this process, as a parameter.
    """

    _frozen_names = ("weight",)

    def __init__(
        self,
        client: Client,
        weights: Quantized | Bank | str | FusedWeights,
        bias: torch.Tensor | None = None,
        *,
        _layer_index: int = 0,
    ) -> None:
        torch.nn.Module.__init__(self)  # The constructor of Linear would allocate dense weights.
        if not isinstance(weights, FusedWeights):
            weights = _make_single_weights(client, weights)
        self._bind(weights, _layer_index)
        self.out_features, self.in_features = weights.row_counts[_layer_index], self.bank.shape[1]
        if bias is not None and bias.shape != (self.out_features,):
            message = f"bias needs the shape ({self.out_features},), got {tuple(bias.shape)}"
            raise make_invalid_argument(message)
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias.detach())
        self.register_parameter("bias", bias)
        self._register_dtype_probe(torch.empty(0))

    def _bind(self, weights: FusedWeights, layer_index: int) -> None:
        self._weights, self._layer_index = weights, layer_index
        self._handle = _operators.make_handle(weights)

    @property
    def bank(self) -> Bank:
        """The layer's bank, which may also contain the rows of other layers."""
        return self._weights.bank

    @property
    def weight(self) -> torch.Tensor:
        """The dequantized weights, cached when their values are first read. A write raises."""
        shape, probe = (self.out_features, self.in_features), self._dtype_probe
        if torch.compiler.is_compiling():
            values = _operators.dequantize(self._handle, self._layer_index, *shape)
            return CompiledWeight(values.to(probe))
        weights, layer_index = self._weights, self._layer_index
        metadata = torch.empty(shape, dtype=probe.dtype, device="meta")
        return ReadOnlyWeight(
            metadata, probe.device, lambda: weights.get_dense_weight(layer_index).to(probe)
        )

    def dequantize(self) -> torch.Tensor:
        """Returns the weights as f32 on the CPU."""
        return self._weights.dequantize(self._layer_index)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = self.bias
        is_f32 = bias is not None  # With f32, the sum is rounded only once.
        if _operators.needs_operator(input):
            y = _operators.linear(input, self._handle, self._layer_index, self.out_features, is_f32)
        else:
            y = self._weights.multiply(input, self._layer_index, "f32" if is_f32 else None)
        return y if bias is None else (y + bias).to(input.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.bank.format}"

    def _make_loader(self, name: str) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda like: self.dequantize().to(like.device, like.dtype)

    def _make_state_tensor(self, name: str) -> torch.Tensor:
        with torch.inference_mode(False):
            return StateDictWeight(self.dequantize().to(self._dtype_probe))


def _make_single_weights(client: Client, weights: Quantized | Bank | str) -> FusedWeights:
    bank = client.bank(weights) if isinstance(weights, str) else weights
    if not isinstance(bank, Quantized | Bank):
        raise make_invalid_argument(
            f"weights must be a Quantized, a Bank or a name, got {type(bank).__name__}; "
            "client.quantize converts a tensor to a Quantized"
        )
    if len(bank.shape) != 2:
        raise make_invalid_argument(f"weights need the shape [out, in], got {bank.shape}")
    if isinstance(bank, Bank):
        return FusedWeights(client, bank, bank.shape[:1])
    return FusedWeights(client, client.load(bank), bank.shape[:1], bank)
