"""The arguments and results of each client method."""

import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
from sdk_helpers import (
    FORMATS,
    dump_planes,
    expect_invalid_argument,
    make_normal,
)

import narrowcast as nc
from narrowcast._transport.connection import Connection

DENSE_DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


@pytest.fixture(scope="module", params=[200, 1500, 20000])
def chunking_client(request, address):
    with nc.connect(address, piece_bytes=request.param, shared_memory=False) as client:
        yield client


@pytest.mark.parametrize(
    "input_mib, piece_bytes, request_count",
    [(2, None, 2), (12, None, 8), (24, None, 12), (8, 1 << 20, 16)],
)
def test_inline_chunks_grow_with_the_tensor(
    address, monkeypatch, input_mib, piece_bytes, request_count
):
    x = np.arange(input_mib << 18, dtype=np.float32)
    requests, start_call = [], Connection.start_call
    monkeypatch.setattr(Connection, "start_call", lambda *a: requests.append(0) or start_call(*a))
    with nc.connect(address, piece_bytes=piece_bytes, shared_memory=False) as client:
        assert np.array_equal(client.cast(x, "i32"), x)
    assert len(requests) == request_count


def test_quantize_matches_known_bytes(client):
    w = np.zeros(32, np.float32)
    w[:2] = 0.5, 6
    q = client.quantize(w, "mxfp4")
    assert (q.format, q.shape, q.block, q.global_scale) == ("fp4_planar", (32,), (1, 32), None)
    assert (q.data.tolist(), q.scales.tolist()) == ([0x71] + [0] * 15, [127])
    assert client.dequantize(q).tolist() == w.tolist()


@pytest.mark.parametrize(
    "format, data, scales, scale_dtype",
    [
        ("block_fp8", (2, 130, 160), (2, 2, 2), np.uint8),
        ("fp4_planar", (2, 130, 80), (2, 130, 5), np.uint8),
        ("block_fp8_f32", (2, 130, 160), (2, 2, 2), np.float32),
        ("nvfp4", (2, 130, 80), (2, 130, 10), np.uint8),
        ("hif8", (2, 130, 160), (2, 130, 1), np.float32),
    ],
)
def test_quantize_returns_documented_plane_shapes(client, format, data, scales, scale_dtype):
    w = make_normal(2, 130, 160)
    q = client.quantize(w, format)
    assert (q.data.shape, q.data.dtype) == (data, np.uint8)
    assert (q.scales.shape, q.scales.dtype) == (scales, scale_dtype)
    if format == "nvfp4":
        assert q.global_scale.tolist() == (abs(w).max((1, 2)) / np.float32(2688)).tolist()
    for name, dtype in DENSE_DTYPES.items():
        dequantized = client.dequantize(q, dtype=name)
        assert (dequantized.dtype, dequantized.shape, dequantized.flags.writeable) == (
            dtype,
            w.shape,
            True,
        )
        assert np.linalg.norm(dequantized.astype(np.float32) - w) < 0.13 * np.linalg.norm(w)


def test_quantize_forwards_options(client):
    sevens = np.full((2, 128), 7, np.float32)
    assert client.quantize(sevens, "fp4_planar").scales.max() == 128
    assert client.quantize(sevens, "fp4_planar", rule="floor").scales.max() == 127
    assert client.quantize(sevens, "block_fp8", block=(1, 64)).scales.shape == (2, 2)
    assert client.quantize(sevens, "hif8", target=224).scales.tolist() == [[7 / 224]] * 2
    assert client.quantize(sevens, "nvfp4", global_scale=0.5).global_scale == 0.5
    explicit_scales = client.quantize(sevens, "block_fp8", scales=np.uint8([[127]]))
    assert explicit_scales.data.view(ml_dtypes.float8_e4m3fn).max() == 7
    scales_only_result = client.quantize(sevens, "block_fp8", scales_only=True)
    assert (scales_only_result.data, scales_only_result.scales.tolist()) == (None, [[121]])


def test_dequantize_accepts_external_planes(client):
    codes = np.full((40, 96), 1.5, ml_dtypes.float8_e4m3fn)
    scales = np.arange(125, 131, dtype=np.uint8).reshape(2, 3)
    expected = (1.5 * 2.0 ** (scales - 127.0)).repeat(32, 0).repeat(32, 1)[:40]
    for data in codes, codes.view(np.uint8), codes.view(np.int8).ravel():
        q = nc.Quantized(
            format="block_fp8", shape=(40, 96), data=data, scales=scales, block=(32, 32)
        )
        assert np.array_equal(client.dequantize(q), expected)


@pytest.mark.parametrize("dtype", DENSE_DTYPES.values())
def test_input_accepts_any_strides_alignment_and_byte_order(client, chunking_client, dtype):
    w = make_normal(2, 6, 64, dtype=dtype)
    unaligned = np.frombuffer(b"." + w.tobytes(), dtype, offset=1).reshape(w.shape)
    views = [np.asfortranarray(w), w[::-1, ::2, ::-2], np.broadcast_to(w[0, 0], w.shape), unaligned]
    if dtype != ml_dtypes.bfloat16:
        views.append(w.astype(w.dtype.newbyteorder()))
    for view in views:
        contiguous = np.array(view, dtype, order="C")
        for sender in client, chunking_client:
            assert dump_planes(sender.quantize(view, "nvfp4")) == dump_planes(
                client.quantize(contiguous, "nvfp4")
            )
            assert np.array_equal(sender.cast(view, "f64"), contiguous.astype(np.float64))


@pytest.mark.parametrize("format", FORMATS)
def test_chunking_preserves_output_bytes(client, chunking_client, format):
    w = make_normal(2, 9, 160) * np.float32(2.0 ** (np.arange(160) % 23))
    has_fixed_block = format in ("fp4_planar", "mxfp8", "nvfp4")
    for block in [None] if has_fixed_block else [None, (4, 50), (2**31 - 1, 1)]:
        q = client.quantize(w, format, block=block)
        assert dump_planes(chunking_client.quantize(w, format, block=block)) == dump_planes(q)
        assert (
            dump_planes(chunking_client.quantize(w, format, block=block, scales_only=True))[1:]
            == dump_planes(q)[1:]
        )
        explicit_scales = {"block": block, "scales": q.scales, "global_scale": q.global_scale}
        assert dump_planes(
            chunking_client.quantize(w[::-1], format, **explicit_scales)
        ) == dump_planes(client.quantize(w[::-1], format, **explicit_scales))
        assert chunking_client.dequantize(q).tobytes() == client.dequantize(q).tobytes()


def test_chunking_preserves_element_errors(client, chunking_client):
    w = make_normal(2, 40, 96)
    q = client.quantize(w, "block_fp8", block=(32, 32))
    w[1, 30, 2] = w[1, 3, 90] = np.nan
    q.data[1, 30, 2] = q.data[1, 3, 90] = 0x7F
    bad_scales = np.full_like(q.scales, 0xFF)
    for call in (
        lambda sender: sender.quantize(w, "block_fp8", block=(32, 32)),
        lambda sender: sender.quantize(w, "block_fp8", block=(32, 32), scales=bad_scales),
        lambda sender: sender.dequantize(q),
        lambda sender: sender.cast(w, "e2m1", overflow="saturate"),
    ):
        unchunked_error, chunked_error = (
            expect_invalid_argument(call, client),
            expect_invalid_argument(call, chunking_client),
        )
        assert (chunked_error.index, chunked_error.message) == (
            43 * 96 + 90,
            unchunked_error.message,
        )
    assert pickle.loads(pickle.dumps(chunked_error)).index == chunked_error.index


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (0,), (0, 2, 32), (2, 0, 32)])
def test_round_trip_preserves_empty_shapes(client, format, shape):
    assert client.dequantize(client.quantize(np.zeros(shape, np.float16), format)).shape == shape


def test_calls_exceed_4_mib_and_max_message_size(client, start_server):
    w = make_normal(1024, 2048)
    q = client.quantize(w, "fp4_planar")
    values = client.dequantize(q)
    assert np.array_equal(values[-1], client.dequantize(client.quantize(w[-1], "fp4_planar")))
    with nc.connect(start_server("--max-message", "1MiB").address) as limited_client:
        assert dump_planes(limited_client.quantize(w, "fp4_planar")) == dump_planes(q)
        assert np.array_equal(limited_client.dequantize(q), values)
        assert np.array_equal(limited_client.linear(w[:200], q), client.linear(w[:200], q))


def test_cast_and_bitcast_match_known_values(client):
    x = np.float32([448, 464, 465, 1000, -1000])
    assert expect_invalid_argument(client.cast, x, "e4m3").index == 2
    b = client.cast(x, "e4m3", overflow="saturate")
    assert (b.dtype, b.tobytes().hex()) == (ml_dtypes.float8_e4m3fn, "7e7e7e7efe")
    assert client.bitcast(x, "i32").tolist() == x.view(np.int32).tolist()
    assert client.bitcast(x.view(np.uint32), "f32").tolist() == x.tolist()
    assert client.bitcast(np.uint16([0x3C00]), "f16").tolist() == [1]
    codes = client.cast(np.float16([1, -2]), "hif8")
    assert (codes.dtype, codes.tolist()) == (np.uint8, [0x08, 0x90])
    assert client.cast(codes, "f32", source="hif8").tolist() == [1, -2]
    assert client.cast(codes, "hif8_rank", source="hif8").tolist() == [0x40, 0xC8]
    assert client.cast(np.float32(1 + 2**-12), "tf32").tolist() == 1
    assert client.cast([0, 3], "bool").tolist() == [False, True]
    assert client.cast(np.zeros((0, 128)), "i8").shape == (0, 128)
    # f64 input is sent unchanged. Converted to f32 first, this would be a tie and round down.
    assert client.cast(1.3125 + 2**-40, "e4m3").tobytes() == b"\x3b"


def test_integer_cast_applies_overflow_mode(client):
    x = np.int32([5, 300, -300])
    assert expect_invalid_argument(client.cast, x, "i8").index == 1
    assert client.cast(x, "i8", overflow="saturate").tolist() == [5, 127, -128]
    assert client.cast(x, "i8", overflow="wrap").tolist() == [5, 44, -44]


@pytest.mark.parametrize("format", ["block_fp8", "nvfp4"])
def test_linear_matches_dequantized_product(client, chunking_client, format):
    q = client.quantize(make_normal(40, 96), format)
    a, bias = make_normal(2, 7, 96, seed=1), make_normal(40, dtype=np.float16)
    bank = client.load(q)
    y = client.linear(a, bank, bias=bias)
    assert np.allclose(y, a @ client.dequantize(q).T + bias, atol=1e-4)
    for sender, weights in (
        (client, q),
        (chunking_client, q),
        (chunking_client, bank),
        (client, client.bank(bank.id)),
    ):
        assert sender.linear(a, weights, bias=bias).tobytes() == y.tobytes()
    assert client.linear(a[0, 0], bank, bias=bias).tobytes() == y[0, 0].tobytes()
    assert client.linear(a.astype(ml_dtypes.bfloat16), bank).dtype == ml_dtypes.bfloat16
    assert client.linear(a, bank, dtype="f16").dtype == np.float16
    assert client.linear(a[:0], bank).shape == (0, 7, 40)


def test_linear_selects_experts_per_row(client, chunking_client):
    q = client.quantize(make_normal(4, 24, 32), "fp4_planar")
    a, bias = make_normal(2, 3, 32, seed=1), make_normal(4, 24, seed=2)
    experts = np.random.default_rng(0).integers(0, 4, (2, 3, 5))
    expected = np.einsum("bri,brkoi->brko", a, client.dequantize(q)[experts]) + bias[experts]
    y = client.linear(a, q, bias=bias, experts=experts)
    assert y.shape == expected.shape and np.allclose(y, expected, atol=1e-4)
    flat = chunking_client.linear(a, q, bias=bias, experts=experts.reshape(6, 5).astype(">i4"))
    assert np.array_equal(flat, y.reshape(6, 5, 24))


W = make_normal(4, 64)


@pytest.mark.parametrize(
    "call, message_pattern",
    [
        (lambda client, q: client.quantize(W.astype(np.float64), "mxfp8"), "got f64.*astype"),
        (lambda client, q: client.quantize(W.astype(np.int32), "mxfp8"), "got i32"),
        (lambda client, q: client.quantize(W, "int4"), "one of block_fp8.*int4"),
        (lambda client, q: client.quantize(W[0, 0], "mxfp8"), "one axis"),
        (lambda client, q: client.quantize(W[:, :48], "fp4_planar"), "multiple of 32, got 48"),
        (lambda client, q: client.quantize(W, "block_fp8", block=(0, 1)), "block"),
        (lambda client, q: client.quantize(W, "block_fp8", block=32), "block"),
        (lambda client, q: client.quantize(W, "block_fp8", block=(1.0, 32.0)), "block"),
        (lambda client, q: client.quantize(W, "block_fp8", block=(1, None)), "block"),
        (lambda client, q: client.quantize(W, ["mxfp8"]), "format"),
        (lambda client, q: client.quantize(W, "mxfp8", rule=1), "rule"),
        (lambda client, q: client.quantize(W, "hif8", target=[1, 2]), "target"),
        (lambda client, q: client.quantize(W, "hif8", timeout="soon"), "timeout"),
        (lambda client, q: client.cast(W, "e4m3", overflow=True), "overflow"),
        (lambda client, q: client.cast(W, ["f32"]), "dtype"),
        (lambda client, q: client.bank(3), "name"),
        (lambda client, q: client.drop(3), "bank"),
        (lambda client, q: client.linear(W, dataclasses.replace(q, shape=64)), "shape"),
        (lambda client, q: client.quantize(W, "fp4_planar", block=(1, 16)), "block must be 1x32"),
        (lambda client, q: client.quantize(W, "mxfp8", rule="round"), "rceil, floor"),
        (lambda client, q: client.quantize(W, "nvfp4", rule="floor"), "takes nearest, search"),
        (lambda client, q: client.quantize(W, "hif8", target=15 + 1e-9), "not exact in f32"),
        (lambda client, q: client.quantize(W, "nvfp4", global_scale=0.1), "not exact in f32"),
        (lambda client, q: client.quantize(W, "mxfp8", global_scale=1.0), "does not apply"),
        (
            lambda client, q: client.quantize(W, "nvfp4", scales=np.zeros((4, 4), "u1")),
            "global_scale",
        ),
        (
            lambda client, q: client.quantize(W, "mxfp8", scales=q.scales, scales_only=True),
            "scales_only",
        ),
        (lambda client, q: client.quantize(W, "mxfp8", scales=q.scales.T), r"shape \(4, 2\)"),
        (lambda client, q: client.quantize(W, "mxfp8", scales=np.float32(q.scales)), "must be u8"),
        (lambda client, q: client.dequantize(W), "Quantized"),
        (lambda client, q: client.dequantize(q, "e4m3"), "f32, bf16 or f16"),
        (
            lambda client, q: client.dequantize(dataclasses.replace(q, data=None)),
            "data must be provided",
        ),
        (
            lambda client, q: client.dequantize(dataclasses.replace(q, shape=(65536, 65536))),
            "shape",
        ),
        (lambda client, q: client.cast(W, "fp8"), "one of f64.*fp8"),
        (lambda client, q: client.cast(W, np.float16), "one of f64.*numpy.float16"),
        (lambda client, q: client.dequantize(q, np.float16), "dtype must be one of"),
        (lambda client, q: client.linear(W, q, dtype=np.float16), "dtype must be one of"),
        (lambda client, q: client.cast(W, "e4m3", overflow="clip"), "saturate"),
        (lambda client, q: client.cast(W, "e4m3", overflow="wrap"), "wrap"),
        (lambda client, q: client.cast([[1], [1, 2]], "f32"), "input must be an array"),
        (lambda client, q: client.bank("\ud800"), "name must be encodable"),
        (lambda client, q: client.empty((1,) * 100), "shape"),
        (lambda client, q: nc.connect(50051), "address"),
        (lambda client, q: nc.connect("localhost:1", timeout=None), "timeout"),
        (lambda client, q: nc.connect("localhost:1", connect_timeout="3"), "connect_timeout"),
        (lambda client, q: nc.connect("localhost:1", piece_bytes="1MiB"), "piece_bytes"),
        (lambda client, q: client.cast(W.astype(np.uint32), "f32"), "one of f64.*uint32"),
        (lambda client, q: client.cast(W.astype(np.complex64), "f32"), "real numbers"),
        (lambda client, q: client.cast(W, "f32", source="hif8"), "uint8"),
        (lambda client, q: client.bitcast(W, "i16"), "f32, tf32, i32"),
        (lambda client, q: client.linear(W.T, q), r"\[..., 64\]"),
        (lambda client, q: client.linear(W, W), "Bank or a Quantized"),
        (lambda client, q: client.linear(W, q, bias=W[0]), "bias"),
        (lambda client, q: client.linear(W, q, experts=[[0]] * 4), "experts must be omitted"),
        (lambda client, q: client.load(client.quantize(W[:0], "mxfp8")), "empty"),
        (lambda client, q: client.linear(W[:, :0], client.quantize(W[:0, :0], "mxfp8")), "empty"),
    ],
)
def test_invalid_argument_message_names_cause(client, call, message_pattern):
    with pytest.raises(nc.Error, match="INVALID_ARGUMENT: .*" + message_pattern):
        call(client, client.quantize(W, "mxfp8"))
