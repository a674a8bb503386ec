"""Intercepts the products of weights and activations, whichever module computes them."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import embedding, linear

# The index of the activations among each function's arguments. The weight is the next argument.
_INPUT_INDICES = {
    linear: 0,
    torch.addmm: 1,
    torch.baddbmm: 1,
    **dict.fromkeys([torch.matmul, torch.mm, torch.bmm], 0),
    **dict.fromkeys([torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.mm], 0),
}
_MAX_UPCAST_ELEMENTS = 1 << 26


class Product(NamedTuple):
    """`outputs` is `inputs @ weight`, plus any bias."""

    name: str  # The parameter that `weight` is a view of.
    offset: int  # The index of the first element of `weight` in that parameter.
    expert: int | None  # The index of `weight`, if it is one matrix of a stack.
    inputs: torch.Tensor
    weight: torch.Tensor  # [cols, rows], or [experts, cols, rows].
    outputs: torch.Tensor


Observer = Callable[[Product], None]


class ProductMode(torch.overrides.TorchFunctionMode):
    """Passes each product with one of `parameters` to `observe`.

    With `upcast`, products and embedding lookups are in f32, so weights can stay in 16 bits.
    """

    def __init__(
        self, parameters: Mapping[str, torch.Tensor], observe: Observer | None, upcast: bool
    ) -> None:
        super().__init__()
        self._parameters = sorted(parameters.items(), key=lambda item: item[1].data_ptr())
        self._addresses = [parameter.data_ptr() for _, parameter in self._parameters]
        self._observe, self._upcast = observe, upcast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        index = _INPUT_INDICES.get(func)
        if index is None or len(args) < index + 2:
            result = func(*args, **kwargs)
            return result.float() if func is embedding and self._upcast else result
        if not self._upcast:
            outputs = func(*args, **kwargs)
        elif func is linear:
            outputs = _compute_linear_f32(*args, **kwargs)
        else:
            outputs = func(*(argument.float() for argument in args), **kwargs)
        inputs, weight = args[index : index + 2]
        if self._observe and weight.ndim > 1:
            self._report_product(inputs, weight.mT if func is linear else weight, outputs)
        return outputs

    def _report_product(
        self, inputs: torch.Tensor, weight: torch.Tensor, outputs: torch.Tensor
    ) -> None:
        index = bisect.bisect_right(self._addresses, weight.data_ptr()) - 1
        if index < 0 or self._observe is None:
            return
        name, parameter = self._parameters[index]
        offset = (weight.data_ptr() - self._addresses[index]) // parameter.element_size()
        if offset < parameter.numel():
            expert = offset // parameter.stride(0) if parameter.ndim > weight.ndim else None
            self._observe(Product(name, offset, expert, inputs, weight, outputs))


def _compute_linear_f32(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    multiply: Any = linear if weight.dtype == torch.float32 else _UpcastLinear.apply
    outputs: torch.Tensor = multiply(inputs.float(), weight)
    return outputs if bias is None else outputs + bias


class _UpcastLinear(torch.autograd.Function):
    """Upcasts a large weight, such as the head, a block of rows at a time in each direction."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.blocks = weight.split(max(_MAX_UPCAST_ELEMENTS // weight.shape[-1], 1))
        products = [linear(inputs, block.float()) for block in context.blocks]
        return products[0] if len(products) == 1 else torch.cat(products, -1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, None]:
        pairs = zip(gradient.split(len(context.blocks[0]), -1), context.blocks, strict=True)
        return sum(part @ block.float() for part, block in pairs), None
