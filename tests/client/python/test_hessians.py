"""The rule "calibrated" through the SDK: chunking, and the life cycle of a Hessian."""

import tracemalloc

import grpc
import numpy as np
import pytest
from sdk_helpers import (
    connect_as,
    dump_planes,
    expect_invalid_argument,
    get_error_code,
    make_normal,
    parametrize_client_kinds,
)

import narrowcast as nc

COLS = 256
W = make_normal(2, 150, COLS) * make_normal(2, 150, 1, seed=1)
H = (0.9 ** abs(np.subtract.outer(range(COLS), range(COLS)))).astype(np.float32)
DIAGONAL = np.exp(2 * make_normal(COLS, seed=2))


def compute_weighted_error(client, q):
    error = client.dequantize(q) - W
    return np.sum(error @ H * error)


@pytest.mark.parametrize("format", ["nvfp4", "fp4_planar", "block_fp8"])
def test_result_has_lower_error_and_does_not_depend_on_chunking(client, address, format):
    hessian = client.load_hessian(H, format)
    calibrated = client.quantize(W, format, hessian=hessian)
    plain_error = compute_weighted_error(client, client.quantize(W, format))
    assert compute_weighted_error(client, calibrated) < 0.7 * plain_error
    weighted = client.quantize(W, format, hessian=DIAGONAL)
    for piece_bytes, shared_memory in (100, False), (50_000, False), (150_000, True):
        with nc.connect(address, piece_bytes=piece_bytes, shared_memory=shared_memory) as chunked:
            for source, expected in (hessian, calibrated), (DIAGONAL, weighted):
                q = chunked.quantize(W, format, hessian=source)
                assert dump_planes(q) == dump_planes(expected)


def test_supplied_global_scale_is_used_by_every_chunk(client, address):
    options = {"hessian": H, "global_scale": np.float32([0.01, 0.02])}
    expected = client.quantize(W, "nvfp4", **options)
    assert np.array_equal(expected.global_scale, options["global_scale"])
    with nc.connect(address, piece_bytes=20_000) as chunked:
        assert dump_planes(chunked.quantize(W, "nvfp4", **options)) == dump_planes(expected)


@parametrize_client_kinds
def test_hessian_is_reloaded_after_drop_and_restart(client, start_server, kind):
    server, expected = start_server(), dump_planes(client.quantize(W, "nvfp4", hessian=H))
    with connect_as(kind, server.address, connect_timeout=30) as (other_client, complete):
        hessian = complete(other_client.load_hessian(H.T, "nvfp4"))
        assert (hessian.cols, hessian.fallback) == (COLS, "")
        complete(other_client.drop(hessian))
        for _ in range(2):
            q = complete(other_client.quantize(W, "nvfp4", hessian=hessian))
            assert dump_planes(q) == expected
            server.stop()
            server.start()


def test_matrix_argument_is_dropped_after_call(client):
    hessian = client.load_hessian(H, "nvfp4")
    client.quantize(W, "nvfp4", hessian=H)
    assert get_error_code(client.drop, hessian) == grpc.StatusCode.NOT_FOUND


def test_fallback_is_reported(client):
    assert client.load_hessian(0 * H, "nvfp4").fallback == "unweighted"
    assert client.quantize(W, "nvfp4", hessian=0 * H).hessian_fallback == "unweighted"
    assert client.quantize(W, "nvfp4", hessian=H).hessian_fallback == ""


def test_strided_matrix_is_not_copied_whole(address):
    matrix = np.eye(1024, dtype=np.float32).T
    with nc.connect(address, piece_bytes=64 << 10) as client:
        tracemalloc.start()
        try:
            client.drop(client.load_hessian(matrix, "nvfp4"))
            assert tracemalloc.get_traced_memory()[1] < matrix.nbytes // 4
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hessian": H.astype(np.float64)}, "must be f32"),
        ({"hessian": H[:32]}, "needs the shape [cols, cols]"),
        ({"hessian": DIAGONAL[:32]}, "needs 256 columns"),
        ({"hessian": np.triu(H)}, "symmetric"),
        ({"hessian": H, "rule": "search"}, "mutually exclusive"),
        ({"hessian": H, "scales_only": True}, "mutually exclusive"),
        ({"rule": "calibrated"}, "essian"),
    ],
)
def test_invalid_hessian_is_rejected(client, options, message):
    assert message in expect_invalid_argument(client.quantize, W, "nvfp4", **options).message
