"""The load generator, `narrowcast bench --server`."""

import json
import subprocess

import pytest

# Maps each case to the row count and the payload bytes of one call.
CASES = {
    "quantize f32 nvfp4 256x512": (256, 256 * 512 * 4 + 256 * 256 + 256 * 32 + 4),
    "dequantize bf16 block_fp8 64x128 block=1x64 offset=1": (64, 64 * 128 * 3 + 128),
    "linear f16 fp4_planar 96x64 m=3": (3, 3 * (96 + 64) * 2),
    "mlp bf16 nvfp4 64x32 m=2 experts=4 top_k=2": (2, 2 * 2 * 64 * 2),
    "cast f32 e4m3 10x10": (10, 500),
}


def run_bench(*args):
    command = ["narrowcast", "bench", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("path", ["auto", "bytes", "region"])
def test_bench_reports_each_case(address, path):
    flags = "--server", address, "--concurrency", "3", "--seconds", "0.02", "--path", path
    process = run_bench(*CASES, *flags, "--json")
    assert process.returncode == 0, process.stderr
    for result, (case, (row_count, payload_bytes)) in zip(
        json.loads(process.stdout)["cases"], CASES.items(), strict=True
    ):
        assert result["case"] == case and result["calls"] >= 3
        assert result["rows_per_second"] == pytest.approx(row_count * result["calls_per_second"])
        assert result["bytes_per_second"] == pytest.approx(
            payload_bytes * result["calls_per_second"]
        )
        assert 0 < result["p50_seconds"] <= result["p99_seconds"]


@pytest.mark.parametrize(
    "args, expected_message",
    [
        (["--concurrency", "0"], "--concurrency must be"),
        (["--seconds", "nan"], "--seconds"),
        (["--path", "unknown"], "auto, bytes or region"),
        (["--threads", "1"], "cannot be combined with --server"),
        (["quantize f32 fp4_planar 4x48"], "multiple of 32"),
    ],
)
def test_bench_rejects_invalid_flags(address, args, expected_message):
    process = run_bench("--server", address, *args)
    assert process.returncode == 2 and expected_message in process.stderr


def test_bench_concurrency_requires_server():
    assert "need --server" in run_bench("--concurrency", "4").stderr
