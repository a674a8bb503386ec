"""Makes a backward pass through a client call fail, instead of silently omitting its gradient."""

import functools
import sys
from typing import Any, NoReturn

import grpc

from ._arrays import Array
from ._error import Error


@functools.cache
def _define_function() -> Any:
    """Returns an autograd function. It is defined on first use, because torch is optional."""

    def forward(_context: Any, _input: Any, get_result: Any) -> Any:
        return get_result()  # torch would make a tensor argument's result a read-only view.

    def backward(_context: Any, *_gradients: Any) -> NoReturn:
        raise Error(
            grpc.StatusCode.FAILED_PRECONDITION,
            "Client.linear, Client.mlp and Client.cast have no gradient; use "
            "narrowcast.torch.RemoteLinear, or detach() the input",
        )

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("NarrowcastCall", (sys.modules["torch"].autograd.Function,), methods)


def reject_backward(input: Array, result: Array) -> Array:
    """Returns `result`. If `input` was computed under autograd, a backward pass through it raises.

    A leaf, such as a parameter, is treated as a constant.
    """
    if getattr(input, "grad_fn", None) is None:
        return result
    return _define_function().apply(input, lambda: result)
