"""Reinterprets NumPy arrays and torch tensors as raw integers and back, with no conversion."""

import functools
import math
import sys
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from ._error import make_invalid_argument

Array: TypeAlias = Any  # A NumPy array or, since torch is optional, an untyped torch tensor.
RawArray: TypeAlias = npt.NDArray[Any]  # Unsigned integers, with any strides and byte order.

# NumPy and torch share these names. A dtype that a library lacks is stored as uint8 codes.
_LIBRARY_NAMES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "i64": "int64",
    "i32": "int32",
    "i16": "int16",
    "i8": "int8",
    "u8": "uint8",
    "bool": "bool",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
    "e2m1": "float4_e2m1fn",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "e8m0": "float8_e8m0fnu",
}
_SERVER_NAMES = {library: name for name, library in _LIBRARY_NAMES.items()} | {"hifloat8": "hif8"}
# Dtype objects are built once, because parsing a name is a measurable part of a small call.
_RAW_DTYPES = {itemsize: np.dtype(f"<u{itemsize}") for itemsize in (1, 2, 4, 8)}
_NUMPY_DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in _LIBRARY_NAMES.values()}


class DenseTensor(NamedTuple):
    dtype: str  # The server's name for it, or the library's name if the server has none.
    raw: RawArray
    device: Any  # None for NumPy.


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        return _RAW_DTYPES[self.itemsize]

    def make_view(self, memory: RawArray) -> RawArray:
        return np.ndarray(self.shape, self.dtype, memory)


def get_device(array: Array) -> Any:
    """Returns None unless `array` is a torch tensor. It never imports torch."""
    torch = sys.modules.get("torch")
    return array.device if torch is not None and isinstance(array, torch.Tensor) else None


@functools.lru_cache(64)
def _get_dtype_name(dtype: Any) -> str:
    """The result is cached because the lookup is a measurable part of a small call's latency."""
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def read_tensor(array: Array, parameter: str) -> DenseTensor:
    """The result shares memory with `array` if that is on the CPU."""
    device = get_device(array)
    if device is not None:
        torch = sys.modules["torch"]
        dtype = _get_dtype_name(array.dtype)
        if array.layout != torch.strided or array.is_meta or array.is_quantized or array.is_nested:
            raise make_invalid_argument(f"{parameter} must be dense, unquantized and not on meta")
        if array.is_complex():
            raise make_invalid_argument(f"{parameter} must be real numbers, got {dtype}")
        if dtype != "float32":  # NumPy lacks many of torch's other dtypes.
            array = array.resolve_neg().view(getattr(torch, f"int{8 * array.element_size()}"))
        array = array.numpy(force=True)
    else:
        try:
            array = np.asarray(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise make_invalid_argument(f"{parameter} must be an array: {error}") from None
        dtype = _get_dtype_name(array.dtype)
        if array.dtype.kind in "cOSUTmM" or array.dtype.names or array.itemsize not in (1, 2, 4, 8):
            message = f"{parameter} must be real numbers of at most 64 bits, got {dtype}"
            raise make_invalid_argument(message)
    raw_dtype = _RAW_DTYPES[array.itemsize]
    raw = array.view(raw_dtype.newbyteorder(">") if array.dtype.byteorder == ">" else raw_dtype)
    return DenseTensor(_SERVER_NAMES.get(dtype, dtype), raw, device)


def read_float_tensor(array: Array, parameter: str) -> DenseTensor:
    """Accepts only the dtypes that Quantize and PlanarLinear compute on."""
    tensor = read_tensor(array, parameter)
    if tensor.dtype not in ("f32", "bf16", "f16"):
        raise make_invalid_argument(
            f"{parameter} must be f32, bf16 or f16, got {tensor.dtype}; inputs are never rounded "
            'implicitly, so convert it with astype(numpy.float32), float() or cast(x, "f32")'
        )
    return tensor


def read_exact_f32(array: Array, parameter: str) -> DenseTensor:
    """Also accepts Python numbers that f32 represents exactly."""
    tensor = read_tensor(array, parameter)
    if tensor.dtype not in ("f64", "i64") or tensor.device is not None:
        return tensor
    with np.errstate(over="ignore"):
        rounded = np.asarray(array).astype(np.float32)
    if not np.array_equal(rounded, np.asarray(array), equal_nan=True):
        raise make_invalid_argument(f"{parameter} is not exact in f32; round it with numpy.float32")
    return read_tensor(rounded, parameter)


def to_array(raw: RawArray, dtype: str, device: Any) -> Array:
    """Returns a NumPy array if `device` is None, and otherwise a torch tensor on `device`."""
    name = _LIBRARY_NAMES.get("f32" if dtype == "tf32" else dtype, "uint8")
    if device is None:
        return raw.view(_NUMPY_DTYPES[name])
    torch = sys.modules["torch"]
    if name == "float32":
        return torch.from_numpy(raw.view(np.float32)).to(device)
    integers = torch.from_numpy(raw.view(f"i{raw.itemsize}"))
    return integers.view(getattr(torch, name, torch.uint8)).to(device)


def to_payload(raw: RawArray) -> memoryview:
    """Returns little-endian, row-major bytes. It copies only if `raw` has another layout."""
    return np.ascontiguousarray(raw, _RAW_DTYPES[raw.itemsize]).reshape(-1).view(np.uint8).data


def write_output(result: Array, out: Array) -> Array:
    """Returns `result` if `out` is None, and otherwise `out` with the values of `result`."""
    if out is None:
        return result
    is_torch = get_device(result) is not None
    is_same_kind = get_device(out) is not None if is_torch else isinstance(out, np.ndarray)
    if not is_same_kind or (out.dtype, out.shape) != (result.dtype, result.shape):
        actual = f"{getattr(out, 'dtype', '')} {tuple(getattr(out, 'shape', ()))}"
        raise make_invalid_argument(
            f"out must be {type(result).__name__} {result.dtype} {tuple(result.shape)}, got "
            f"{type(out).__name__} {actual}"
        )
    try:
        out[...] = result
    except (RuntimeError, ValueError) as error:
        raise make_invalid_argument(f"out must be writable: {error}") from None
    return out
