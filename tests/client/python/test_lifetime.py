"""Bank reloads, server restarts, threads, asyncio, forks and the embedded server."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from sdk_helpers import (
    get_error_code,
    run_python,
    suspend_server,
    wait_until,
)

import narrowcast as nc
from narrowcast._transport.connection import Connection

W = np.random.default_rng(0).standard_normal((64, 256)).astype(np.float32)


@pytest.fixture
def uploaded_bank_ids(monkeypatch):
    """Records the id of each uploaded bank."""
    bank_ids, upload = [], Connection.upload

    def record_upload(self, context, *arguments):
        bank_ids.append(context.routing_key)
        return upload(self, context, *arguments)

    monkeypatch.setattr(Connection, "upload", record_upload)
    return bank_ids


def test_bank_id_matches_schema_example(client):
    codes = np.frombuffer(bytes.fromhex("1032547698badcfe"), np.uint8)
    bank = client.load(nc.Quantized("nvfp4", (1, 16), codes, np.uint8([0x38]), global_scale=1.0))
    assert bank.id == "e2970e29d6f56ad7f3eabb8f29fa67d6324bbdc993154a9fa4ed8283f970653b"
    assert bank in client.banks()
    client.drop(bank)
    assert bank not in client.banks()
    for name in bank.id, "no\nsuch bänk":
        assert get_error_code(client.bank, name) == grpc.StatusCode.NOT_FOUND


def test_dropped_bank_is_reloaded_once_across_threads(client, uploaded_bank_ids):
    q = client.quantize(W, "hif8")
    bank = client.load(q)
    assert client.load(q) == bank and uploaded_bank_ids == [bank.id]
    bank_by_id = client.bank(bank.id)
    y = client.linear(W, bank)
    client.drop(bank)
    assert get_error_code(client.linear, W, bank_by_id) == grpc.StatusCode.NOT_FOUND
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda row: client.linear(row, bank), W))
    assert np.array_equal(rows, y) and uploaded_bank_ids == [bank.id] * 2


def test_linear_retries_across_server_restart(start_server):
    server = start_server()
    with nc.connect(server.address, connect_timeout=30) as client:
        bank = client.load(client.quantize(W, "nvfp4"))
        y = client.linear(W, bank)
        server.stop()
        restart = threading.Timer(0.3, server.start)
        restart.start()
        assert np.array_equal(client.linear(W, bank), y)
        restart.join()


def test_connect_reports_missing_server_and_invalid_address(tmp_path):
    with pytest.raises(nc.Error, match="UNAVAILABLE: no server responds.*narrowcast serve"):
        nc.connect(f"unix:{tmp_path}/absent", connect_timeout=0.2)
    assert get_error_code(nc.connect, "localhost") == grpc.StatusCode.INVALID_ARGUMENT


def test_call_succeeds_after_earlier_timeout(start_server):
    server = start_server()
    with nc.connect(server.address, piece_bytes=4096) as client:
        suspend_server(server)
        assert (
            get_error_code(client.cast, W, "f64", timeout=0.2) == grpc.StatusCode.DEADLINE_EXCEEDED
        )
        server.process.send_signal(signal.SIGCONT)
        assert np.array_equal(client.cast(W, "f64", timeout=float("inf")), W)


def test_load_rejects_bank_above_bank_memory(start_server):
    with nc.connect(start_server("--bank-memory", "4KiB").address) as client:
        assert (
            get_error_code(client.load, client.quantize(W, "mxfp8"))
            == grpc.StatusCode.RESOURCE_EXHAUSTED
        )


def test_client_is_thread_safe_and_rejects_calls_after_close(address):
    with nc.connect(address, piece_bytes=20000) as client, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: client.cast(W + i, "f64"), range(40)))
    assert all(np.array_equal(result, W + i) for i, result in enumerate(results))
    with pytest.raises(nc.Error, match="closed"):
        client.cast(W, "f64")


def test_async_client_matches_blocking_client(client, address, uploaded_bank_ids):
    q = client.quantize(W, "nvfp4")
    y = client.linear(W, q)

    async def run_checks():
        async with nc.connect_async(address, piece_bytes=5000) as async_client:
            assert np.array_equal((await async_client.quantize(W, "nvfp4")).data, q.data)
            assert np.array_equal(await async_client.dequantize(q), client.dequantize(q))
            bank = await async_client.load(q)
            await async_client.drop(bank)
            assert np.array_equal(
                await asyncio.gather(*(async_client.linear(row, bank) for row in W)), y
            )
            assert uploaded_bank_ids == [bank.id] * 2
            with pytest.raises(nc.Error) as caught:
                await async_client.cast(np.append(W, np.nan), "i8")
            assert caught.value.index == W.size

            task = asyncio.create_task(async_client.cast(W, "f64"))
            await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert np.array_equal(await async_client.cast(W, "f64"), W)
        embedded = await nc.connect_async()
        assert np.array_equal(await embedded.linear(W, q), y)
        await embedded.close()

    asyncio.run(run_checks())


FORK_SCRIPT = """
import os, narrowcast as nc
with nc.connect() as client:
    if os.fork() == 0:
        for call in lambda: client.cast(1.0, "f32"), nc.connect:
            try:
                call()
            except nc.Error as error:
                print(error, flush=True)
        client.close()
        os._exit(0)
    os.wait()
    print(client.cast(2.0, "i8"))
"""


def test_forked_child_fails_fast_without_stopping_server():
    *error_lines, result = run_python(FORK_SCRIPT).stdout.splitlines()
    assert len(error_lines) == 2 and all('"spawn"' in line for line in error_lines)
    assert result == "2"


@pytest.mark.parametrize("exit_statement", ["client.close()", "pass", "os.kill(os.getpid(), 9)"])
def test_embedded_server_exits_with_client(tmp_path_factory, exit_statement):
    directory = tmp_path_factory.mktemp("e")
    script = (
        "import glob, os, narrowcast as nc; client = nc.connect(); "
        f"print(client.cast(2.0, 'i8'), len(glob.glob('{directory}/*/socket')), flush=True); "
        + exit_statement
    )
    assert run_python(script, TMPDIR=str(directory)).stdout == "2 1\n"
    # The socket's directory is removed after the server exits.
    wait_until(lambda: not any(directory.iterdir()))


def test_embedded_server_reports_startup_failure(tmp_path, monkeypatch):
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(nc.Error, match="on PATH"):
        nc.connect()
    monkeypatch.setenv("PATH", f"{tmp_path}:{path}")
    (tmp_path / "narrowcast").write_text("#!/bin/sh\necho startup failure >&2\nexit 1\n")
    (tmp_path / "narrowcast").chmod(0o755)
    with pytest.raises(nc.Error, match="did not start: startup failure"):
        nc.connect()
