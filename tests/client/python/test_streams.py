"""Small linear calls on open streams, which a client uses without a call socket."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from sdk_helpers import (
    connect_as,
    get_error_code,
    make_normal,
    make_ones,
    parametrize_client_kinds,
    run_mock_server,
    run_python,
    suspend_server,
)

import narrowcast as nc
from narrowcast._transport import stream_pool
from narrowcast.v1 import narrowcast_pb2 as pb

A = make_normal(40, 64, seed=1)


@pytest.fixture
def run_with_stream(client, start_server):
    """Runs `check` with a server, an async client with an open stream, a bank and A's product."""

    def run_check(check, *flags):
        server, q = start_server(*flags), client.quantize(make_normal(32, 64), "mxfp8")

        async def run_checks():
            async with nc.connect_async(
                server.address, connect_timeout=30, shared_memory=False
            ) as async_client:
                bank, y = await async_client.load(q), client.linear(A, q)
                assert np.array_equal(await async_client.linear(A[0], bank), y[0])
                assert async_client.traffic.streamed_calls == 1
                await check(server, async_client, bank, y)

        asyncio.run(run_checks())

    return run_check


@pytest.mark.parametrize("flags", [(), ("--max-message", "1MiB", "--work-memory", "6MiB")])
def test_concurrent_tasks_get_matching_responses(run_with_stream, flags):
    async def check(server, async_client, bank, y):
        for _ in range(2):
            assert np.array_equal(
                await asyncio.gather(*(async_client.linear(a, bank) for a in A)), y
            )
        assert async_client.traffic.streamed_calls > 2

    run_with_stream(check, *flags)


def test_stream_recovers_from_error_dropped_bank_and_restart(run_with_stream):
    async def check(server, async_client, bank, y):
        with pytest.raises(nc.Error, match="INVALID_ARGUMENT: .*bias"):
            await async_client.linear(A[0], bank, bias=A[0])
        assert np.array_equal(await async_client.linear(A[1], bank), y[1])
        await async_client.drop(bank)
        assert np.array_equal(await async_client.linear(A[2], bank), y[2])
        await async_client.linear(A[2], bank)
        server.stop()
        server.start()
        assert np.array_equal(await async_client.linear(A[3], bank), y[3])
        before = async_client.traffic.streamed_calls
        assert np.array_equal(await async_client.linear(A[4], bank), y[4])
        assert async_client.traffic.streamed_calls == before + 1

    run_with_stream(check)


@pytest.mark.parametrize("termination", ["deadline", "cancel"])
def test_late_response_is_discarded(run_with_stream, termination):
    async def check(server, async_client, bank, y):
        suspend_server(server)
        if termination == "deadline":
            with pytest.raises(nc.Error) as caught:
                await async_client.linear(A[1], bank, timeout=0.1)
            assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(async_client.linear(A[1], bank), 0.1)
        server.process.send_signal(signal.SIGCONT)
        assert np.array_equal(await async_client.linear(A[2], bank), y[2])

    run_with_stream(check)


def test_blocking_stream_enforces_deadline(start_server):
    server = start_server()
    with nc.connect(server.address, shared_memory=False) as client, ThreadPoolExecutor(12) as pool:
        q = client.quantize(make_normal(32, 64), "mxfp8")
        bank, y = client.load(q), client.linear(A, q)
        assert np.array_equal(list(pool.map(lambda a: client.linear(a, bank), A)), y)
        assert client.traffic.streamed_calls > 0
        suspend_server(server)
        for timeout in 0.1, 0:
            future = pool.submit(get_error_code, client.linear, A[1], bank, timeout=timeout)
            assert future.result(20) == grpc.StatusCode.DEADLINE_EXCEEDED
        server.process.send_signal(signal.SIGCONT)
        assert np.array_equal([client.linear(a, bank) for a in A], y)


def test_open_stream_does_not_block_process_exit(address):
    script = (
        "import sys, numpy as np, narrowcast as nc; "
        "client = nc.connect(sys.argv[1], shared_memory=False); "
        "w = np.ones((32, 32), np.float32); "
        "client.linear(w, client.load(client.quantize(w, 'mxfp8'))); "
        "print(client.traffic.streamed_calls)"
    )
    process = run_python(script, address)
    assert (process.returncode, process.stdout) == (0, "1\n")


def test_banks_with_same_affinity_share_stream(start_server):
    with nc.connect(start_server().address, shared_memory=False) as client:
        weights = [client.quantize(make_normal(8, 64, seed=seed), "mxfp8") for seed in range(130)]
        for q in weights:
            assert np.array_equal(
                client.linear(A, client.load(q, affinity="model")), client.linear(A, q)
            )
        assert client.traffic.streamed_calls == len(weights)


def test_idle_streams_leave_capacity_for_unary_calls(start_server):
    with nc.connect(
        start_server("--max-streams", "4").address, timeout=20, shared_memory=False
    ) as client:
        for seed in range(6):
            q = client.quantize(make_normal(8, 64, seed=seed), "mxfp8")
            assert np.array_equal(client.linear(A, client.load(q)), client.linear(A, q))
        assert client.traffic.streamed_calls == 2


@parametrize_client_kinds
def test_expired_stream_is_half_closed_and_replaced(client, monkeypatch, kind):
    monkeypatch.setattr(stream_pool, "_LIFETIME_RANGE_SECONDS", (0.3, 0.3))
    bank, active_at_end = client.load(make_ones(1, 64)), []

    def serve_stream(requests, context):
        for _ in requests:
            yield pb.PlanarLinearResponse(output=pb.Tensor(data=bytes(4))).SerializeToString()
        active_at_end.append(context.is_active())

    handlers = {
        "GetInfo": grpc.unary_unary_rpc_method_handler(lambda *_: client.info.SerializeToString()),
        "PlanarLinearStream": grpc.stream_stream_rpc_method_handler(serve_stream),
    }
    with (
        run_mock_server(handlers) as address,
        connect_as(kind, address) as (other_client, complete),
    ):
        complete(other_client.linear(A[0], bank))
        time.sleep(0.35)
        complete(other_client.linear(A[0], bank))
        assert active_at_end == [True] and other_client.traffic.streamed_calls == 2
