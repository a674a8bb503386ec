"""The clients. Client runs the coroutines of AsyncClient on a blocking channel."""

import _thread
import contextlib
import dataclasses
import functools
import sys
import time
import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np

from . import _arrays
from ._arrays import Array, ArraySpec
from ._autograd import reject_backward
from ._error import convert_exception, make_invalid_argument, require_integers, require_string
from ._operations import banks, hessians
from ._operations.banks import Bank
from ._operations.codecs import CastOperation, DequantizeOperation, QuantizeOperation
from ._operations.hessians import Hessian
from ._operations.linear import run_linear
from ._operations.mlp import MlpSettings, run_mlp
from ._operations.small_call import Operands, SmallCallCache
from ._quantized import Layout, Quantized
from ._transport.channel import run_blocking
from ._transport.connection import is_forked
from ._transport.interrupts import run_guarded
from ._transport.traffic import Traffic
from ._transport.transfer import SMALL_PAYLOAD_BYTES
from ._transport.transfer_dispatcher import TransferDispatcher
from .v1 import narrowcast_pb2 as pb

P = ParamSpec("P")
T = TypeVar("T")


def convert_exceptions(
    function: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Applies `convert_exception` to a coroutine function of the public API."""

    @functools.wraps(function)
    async def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await function(*args, **kwargs)
        except BaseException as error:
            raise convert_exception(error) from None

    return call_function


def _close_dropped_client(dispatcher: TransferDispatcher) -> None:
    """Uses a new thread, because garbage collection can run in one that holds a lock of gRPC."""

    def close() -> None:
        dispatcher.region_pool.close()
        dispatcher.connection.channel.close()

    if not is_forked():
        with contextlib.suppress(RuntimeError):  # The process is at its thread limit or is exiting.
            _thread.start_new_thread(close, ())


class AsyncClient:
    """A client for the tasks of one event loop, created by `connect_async`.

    Arrays are NumPy or torch, with any size, strides and byte order, and a result has the array
    type of its input. `timeout` is in seconds and covers all retries. A failure raises `Error`.
    """

    def __init__(self, dispatcher: TransferDispatcher) -> None:
        self._dispatcher = dispatcher
        self._connection = dispatcher.connection
        self._make_context = dispatcher.connection.make_context
        self._small_calls = SmallCallCache(dispatcher.connection)
        self._finalizer = weakref.finalize(self, _close_dropped_client, dispatcher)
        self._finalizer.atexit = False

    @property
    def info(self) -> pb.GetInfoResponse:
        """The server's version, device, limits, formats and dtypes."""
        return self._connection.info

    @property
    def traffic(self) -> Traffic:
        """A snapshot of the byte counters for each transfer path."""
        return dataclasses.replace(self._connection.traffic)

    def empty(self, shape: Sequence[int], dtype: str = "f32", *, like: Array = None) -> Array:
        """Returns an uninitialized array in shared memory, which a local server reads in place.

        With a remote server it is private memory. It is a CPU tensor if `like` is a torch tensor.
        """
        shape = require_integers(shape, "shape")
        spec = ArraySpec(shape, self._connection.get_itemsize(dtype, "dtype"))
        if min(shape, default=0) < 0 or spec.nbytes > sys.maxsize:
            raise make_invalid_argument(f"shape {shape} is negative or exceeds 2^63 - 1 bytes")
        try:
            if spec.nbytes < SMALL_PAYLOAD_BYTES or is_forked():
                raw = np.empty(shape, spec.dtype)
            else:
                raw = spec.make_view(self._dispatcher.region_pool.allocate_bytes(spec.nbytes))
        except MemoryError as error:
            raise convert_exception(error) from None
        except ValueError as error:
            raise make_invalid_argument(f"shape {shape} is not valid in NumPy: {error}") from None
        return _arrays.to_array(raw, dtype, None if _arrays.get_device(like) is None else "cpu")

    @convert_exceptions
    async def quantize(
        self,
        input: Array,
        format: str,
        *,
        block: tuple[int, int] | None = None,
        rule: str | None = None,
        target: float | None = None,
        scales: Array | None = None,
        global_scale: Array | None = None,
        scales_only: bool = False,
        hessian: Hessian | Array | None = None,
        timeout: float | None = None,
    ) -> Quantized:
        """Quantizes f32, bf16 or f16 values to codes and scales.

        `rule` selects how scales are computed, and `target` does so for HiFloat8. `scales` and
        `global_scale` are used unchanged. With `scales_only`, the result has no `data`.

        `hessian` selects the rule "calibrated". It is a result of `load_hessian`, an f32 matrix
        [cols, cols] for this call only, or only that matrix's diagonal.
        """
        tensor = _arrays.read_float_tensor(input, "input")
        layout = Layout(self._connection.formats, format, tensor.raw.shape, block)
        if target is not None:
            number = _arrays.read_exact_f32(target, "target")
            if number.raw.shape or number.dtype != "f32":
                raise make_invalid_argument(f"target must be one f32 number, got {target!r}")
        options = pb.QuantizeRequest(
            format=format,
            block=layout.make_header().block,
            rule=require_string(rule, "rule"),
            target=target,
            scales_only=bool(scales_only),
        )
        planes = {"scales": scales, "global_scale": global_scale}
        connection, context = self._connection, self._make_context(timeout)
        async with hessians.bind_hessian(connection, context, hessian, layout, options) as source:
            operation = QuantizeOperation(connection, tensor, layout, options, source, **planes)
            return await self._dispatcher.run_operation(context, operation)

    @convert_exceptions
    async def dequantize(
        self, q: Quantized, dtype: str = "f32", *, timeout: float | None = None
    ) -> Array:
        """Returns the values of `q` as "f32", "bf16" or "f16"."""
        operation = DequantizeOperation(self._connection, q, dtype)
        return await self._dispatcher.run_operation(self._make_context(timeout), operation)

    @convert_exceptions
    async def cast(
        self,
        input: Array,
        dtype: str,
        *,
        overflow: str | None = None,
        source: str | None = None,
        timeout: float | None = None,
    ) -> Array:
        """Converts `input` to any dtype, with a single rounding.

        `overflow` is "saturate", "nonfinite" or, between integer dtypes, "wrap". By default a value
        out of range becomes Inf, or is rejected if `dtype` has no Inf. `source` is the dtype that
        integer codes encode. A dtype that the array's library lacks is returned as uint8 codes, and
        tf32 as float32.
        """
        overflow = require_string(overflow, "overflow")
        operation = CastOperation(self._connection, input, source, dtype, overflow=overflow)
        result = await self._dispatcher.run_operation(self._make_context(timeout), operation)
        return reject_backward(input, result)

    @convert_exceptions
    async def bitcast(
        self, input: Array, dtype: str, *, source: str | None = None, timeout: float | None = None
    ) -> Array:
        """Reinterprets the bytes of `input` as another dtype of the same size."""
        operation = CastOperation(self._connection, input, source, dtype, bitcast=True)
        return await self._dispatcher.run_operation(self._make_context(timeout), operation)

    @convert_exceptions
    async def linear(
        self,
        activations: Array,
        weights: Bank | Quantized,
        *,
        bias: Array | None = None,
        experts: Array | None = None,
        dtype: str | None = None,
        timeout: float | None = None,
    ) -> Array:
        """Computes `activations @ weights.T + bias`. `dtype` defaults to that of `activations`.

        For a stack of weights, `experts` is [rows, k] and the result is [rows, k, out].
        """
        return await self._run_linear((activations, weights, bias, experts), dtype, timeout)

    @convert_exceptions
    async def mlp(
        self,
        activations: Array,
        *,
        down: Bank,
        gate_up: Bank | None = None,
        gate: Bank | None = None,
        up: Bank | None = None,
        interleaved: bool = False,
        experts: Array | None = None,
        routing_weights: Array | None = None,
        activation: str = "silu",
        alpha: float | None = None,
        up_offset: float | None = None,
        limit: float | None = None,
        gate_up_bias: Array | Bank | None = None,
        gate_bias: Array | Bank | None = None,
        up_bias: Array | Bank | None = None,
        down_bias: Array | Bank | None = None,
        dtype: str | None = None,
        out: Array | None = None,
        timeout: float | None = None,
    ) -> Array:
        """Computes a feed-forward block, `down(f(gate(x)) * up(x))`, in one call.

        Pass `gate_up`, or `gate` and `up`, or `up` alone for `down(f(up(x)))`. The gate's rows
        are the first half of `gate_up`, or its even rows if `interleaved`.

        For stacks of experts, `experts` is [rows, k], and each output row is the sum of its k
        experts' outputs, multiplied by `routing_weights`. The expert index -1 is skipped.

        `activation` is "silu", "gelu", "gelu_tanh" or "relu2". With "silu", the hidden values are
        `g * sigmoid(alpha * g) * (u + up_offset)`, where `g = min(gate(x), limit)` and
        `u = clamp(up(x), -limit, limit)`. These three parameters are rounded to f32.

        A bias is an array or a resident bias. The result is copied to `out`, if it is given.
        """
        operands = (
            activations, experts, routing_weights, gate_up, gate, up, down,
            gate_up_bias, gate_bias, up_bias, down_bias,
        )  # fmt: skip
        settings = activation, alpha, up_offset, limit, interleaved, dtype
        return _arrays.write_output(await self._run_mlp(operands, settings, timeout), out)

    @convert_exceptions
    async def load(
        self, q: Quantized | Array, *, affinity: str = "", timeout: float | None = None
    ) -> Bank:
        """Makes weights, or a dense bias for `mlp`, resident. It uploads only what is missing.

        The bank keeps references to the arrays of `q`, to upload them again after an eviction or a
        restart, so do not modify them. A bias is copied. `Bank` explains `affinity`.
        """
        context, affinity = self._make_context(timeout), require_string(affinity, "affinity")
        if isinstance(q, Quantized) or not hasattr(q, "dtype"):
            layout, planes = Layout.read_quantized(self._connection.formats, q)
            make_bank = functools.partial(banks.make_bank_with_id, layout, planes, affinity)
            bank = await self._connection.channel.run_task(make_bank)
        else:
            bank = banks.make_bias_bank(_arrays.read_float_tensor(q, "a bias"), affinity)
        context.routing_key = bank._routing_key
        await banks.ensure_resident(self._connection, context, bank)
        return bank

    @convert_exceptions
    async def load_hessian(
        self,
        matrix: Array,
        format: str,
        *,
        damping: float | None = None,
        timeout: float | None = None,
    ) -> Hessian:
        """Uploads and factors a Hessian once, for any number of `quantize` calls to `format`.

        `matrix` is f32 [cols, cols]: the sum of x x^T over a layer's inputs x. The result keeps a
        reference to it, to upload it again after an eviction or a restart, so do not modify it.
        `Hessian` explains `damping`.
        """
        context, raw = self._make_context(timeout), hessians.read_hessian(matrix).raw
        return await hessians.load_hessian(self._connection, context, raw, format, damping)

    @convert_exceptions
    async def bank(self, name: str, *, affinity: str = "", timeout: float | None = None) -> Bank:
        """Returns a tensor of the server's --weights, which the server loads now and on demand.

        If the name later refers to other weights, calls use the original ones while they are
        resident, and then fail with FAILED_PRECONDITION.
        A `name` of 64 hex digits is the id of a resident bank, which the client cannot reload.
        """
        name, affinity = require_string(name, "name"), require_string(affinity, "affinity")
        return await banks.get_bank(self._connection, self._make_context(timeout), name, affinity)

    @convert_exceptions
    async def named_banks(
        self, *, include_biases: bool = False, timeout: float | None = None
    ) -> list[Bank]:
        """Lists the tensors of the server's --weights, resident or not, sorted by name."""
        context = self._make_context(timeout)
        return await banks.list_banks(self._connection, context, True, bool(include_biases))

    @convert_exceptions
    async def banks(self, *, timeout: float | None = None) -> list[Bank]:
        """Lists the resident banks of the replica that receives the call."""
        context = self._make_context(timeout)
        return await banks.list_banks(self._connection, context, named=False, include_biases=True)

    @convert_exceptions
    async def drop(self, bank: Bank | Hessian | str, *, timeout: float | None = None) -> None:
        """Removes a bank or a Hessian from the replica that receives the call."""
        if isinstance(bank, Hessian):
            await hessians.drop_hessian(self._connection, self._make_context(timeout), bank)
        else:
            await banks.drop_bank(self._connection, self._make_context(timeout), bank)

    @convert_exceptions
    async def close(self) -> None:
        """Cancels the calls in flight, and stops the server if this client started it."""
        self._finalizer.detach()
        self._dispatcher.region_pool.close()
        await self._connection.close()

    @convert_exceptions
    async def _run_linear(
        self, operands: Operands, dtype: str | None, timeout: float | None
    ) -> Array:
        context = self._make_context(timeout)
        result = await run_linear(self._dispatcher, self._small_calls, context, operands, dtype)
        return reject_backward(operands[0], result)

    @convert_exceptions
    async def _run_mlp(
        self, operands: Operands, settings: MlpSettings, timeout: float | None
    ) -> Array:
        context = self._make_context(timeout)
        result = await run_mlp(self._dispatcher, self._small_calls, context, operands, settings)
        activations, _, routing_weights, *_ = operands
        return reject_backward(activations, reject_backward(routing_weights, result))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _make_blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call_method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_guarded(lambda: run_blocking(method(self._async_client, *args, **kwargs)))

    return call_method


class Client:
    """A thread-safe client, created by `connect`. AsyncClient documents its methods."""

    def __init__(self, async_client: AsyncClient) -> None:
        self._async_client = async_client
        self.empty = async_client.empty
        self._compute_deadline = async_client._connection.compute_deadline
        self._try_repeat_call = async_client._small_calls.try_repeat_call

    @property
    def info(self) -> pb.GetInfoResponse:
        return self._async_client.info

    @property
    def traffic(self) -> Traffic:
        return self._async_client.traffic

    quantize = _make_blocking(AsyncClient.quantize)
    dequantize = _make_blocking(AsyncClient.dequantize)
    cast = _make_blocking(AsyncClient.cast)
    bitcast = _make_blocking(AsyncClient.bitcast)
    load = _make_blocking(AsyncClient.load)
    load_hessian = _make_blocking(AsyncClient.load_hessian)
    bank = _make_blocking(AsyncClient.bank)
    banks = _make_blocking(AsyncClient.banks)
    named_banks = _make_blocking(AsyncClient.named_banks)
    drop = _make_blocking(AsyncClient.drop)
    close = _make_blocking(AsyncClient.close)
    _run_linear = _make_blocking(AsyncClient._run_linear)
    _run_mlp = _make_blocking(AsyncClient._run_mlp)

    def linear(
        self,
        activations: Array,
        weights: Bank | Quantized,
        *,
        bias: Array | None = None,
        experts: Array | None = None,
        dtype: str | None = None,
        timeout: float | None = None,
    ) -> Array:
        operands, deadline = (activations, weights, bias, experts), self._compute_deadline(timeout)
        result = self._try_repeat_call(operands, dtype, deadline)
        if result is None:
            return self._run_linear(operands, dtype, deadline - time.monotonic())
        return result

    def mlp(
        self,
        activations: Array,
        *,
        down: Bank,
        gate_up: Bank | None = None,
        gate: Bank | None = None,
        up: Bank | None = None,
        interleaved: bool = False,
        experts: Array | None = None,
        routing_weights: Array | None = None,
        activation: str = "silu",
        alpha: float | None = None,
        up_offset: float | None = None,
        limit: float | None = None,
        gate_up_bias: Array | Bank | None = None,
        gate_bias: Array | Bank | None = None,
        up_bias: Array | Bank | None = None,
        down_bias: Array | Bank | None = None,
        dtype: str | None = None,
        out: Array | None = None,
        timeout: float | None = None,
    ) -> Array:
        operands = (
            activations, experts, routing_weights, gate_up, gate, up, down,
            gate_up_bias, gate_bias, up_bias, down_bias,
        )  # fmt: skip
        settings = activation, alpha, up_offset, limit, interleaved, dtype
        deadline = self._compute_deadline(timeout)
        result = self._try_repeat_call(operands, settings, deadline)
        if result is None:
            result = self._run_mlp(operands, settings, deadline - time.monotonic())
        return result if out is None else _arrays.write_output(result, out)

    linear.__doc__, mlp.__doc__ = AsyncClient.linear.__doc__, AsyncClient.mlp.__doc__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
