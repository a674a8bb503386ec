"""Small calls to a server on this host, on call sockets."""

import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import ml_dtypes
import numpy as np
import pytest
from sdk_helpers import (
    connect_as,
    expect_invalid_argument,
    get_error_code,
    make_normal,
    make_ones,
    parametrize_client_kinds,
    run_python,
    suspend_server,
)

import narrowcast as nc
from narrowcast._operations.small_call import RequestTemplate

A = make_normal(40, 64, seed=1)


@pytest.fixture
def weights(client):
    return client.quantize(make_normal(32, 64), "mxfp8")


def test_repeated_call_skips_planning_and_returns_own_array(address, weights, monkeypatch):
    with nc.connect(address) as client:
        bank, rows = client.load(weights), A.astype(ml_dtypes.bfloat16)
        expected = client.linear(rows, weights)
        client.linear(rows[0], bank)
        monkeypatch.delattr(RequestTemplate, "run")
        results = [client.linear(row, bank) for row in np.asfortranarray(rows)]
        assert np.array_equal(results, expected)
        assert results[0].flags.writeable and results[0].dtype == rows.dtype
        assert client.traffic.socket_calls == 2 + len(rows)


def test_unusual_inputs_match_plain_ones(client, weights):
    bank, expected = client.load(weights), client.linear(A[0], weights)
    for row in [A[0], A[0].astype(">f4"), list(A[0]), np.ma.array(A[0], mask=A[0] > 0)] * 2:
        assert np.array_equal(client.linear(row, bank), expected)


@parametrize_client_kinds
def test_element_error_has_index_and_keeps_socket(address, kind):
    with connect_as(kind, address) as (client, complete):
        invalid = np.where(np.arange(64) == 7, np.nan, A[0]).astype(np.float32)
        assert (
            expect_invalid_argument(lambda: complete(client.quantize(invalid, "mxfp8"))).index == 7
        )
        assert complete(client.cast(2.0, "i8")) == 2
        assert client.traffic.socket_calls == 1


def test_threads_get_matching_responses(address, weights):
    with nc.connect(address) as client, ThreadPoolExecutor(40) as pool:
        bank, expected = client.load(weights), client.linear(A, weights)
        for _ in range(5):
            assert np.array_equal(list(pool.map(lambda a: client.linear(a, bank), A)), expected)
        assert client.traffic.socket_calls > len(A)


@parametrize_client_kinds
def test_socket_recovers_from_deadline_drop_and_restart(client, start_server, weights, kind):
    server, expected = start_server(), client.linear(A, weights)
    with connect_as(kind, server.address, connect_timeout=30) as (other_client, complete):

        def check_row(index, **options):
            y = complete(other_client.linear(A[index], bank, **options))
            assert np.array_equal(y, expected[index])

        bank = complete(other_client.load(weights))
        check_row(0)
        suspend_server(server)
        assert get_error_code(check_row, 1, timeout=0.1) == grpc.StatusCode.DEADLINE_EXCEEDED
        server.process.send_signal(signal.SIGCONT)
        check_row(2)  # The late response to the previous call must not arrive here.
        complete(other_client.drop(bank))
        check_row(3)
        server.stop()
        server.start()
        check_row(4)
        call_count = other_client.traffic.socket_calls
        check_row(5)
        assert other_client.traffic.socket_calls == call_count + 1


def test_close_ends_waiting_call(start_server, weights):
    server = start_server()
    with nc.connect(server.address) as client:
        bank = client.load(weights)
        client.linear(A[0], bank)
        suspend_server(server)
        threading.Timer(0.1, client.close).start()
        for _ in range(2):
            code = get_error_code(client.linear, A[0], bank, timeout=20)
            assert code == grpc.StatusCode.FAILED_PRECONDITION


def test_server_without_shared_memory_gets_stream(start_server):
    with nc.connect(start_server("--no-shared-memory").address) as client:
        assert (client.linear(np.ones(64, np.float32), client.load(make_ones(8, 64))) == 64).all()
        assert (client.traffic.socket_calls, client.traffic.streamed_calls) == (0, 1)


def test_idle_socket_is_reopened(start_server, weights):
    with contextlib.closing(nc.connect(start_server("--stall-time", "0.2").address)) as client:
        bank = client.load(weights)
        expected = client.linear(A[0], bank)
        time.sleep(0.6)
        assert np.array_equal(client.linear(A[0], bank), expected)
        assert client.traffic.socket_calls == 2


def test_forked_child_cannot_use_socket_of_parent(address):
    script = """
import os, sys, numpy as np, narrowcast as nc
client, w = nc.connect(sys.argv[1]), np.ones((32, 32), np.float32)
bank = client.load(client.quantize(w, "mxfp8"))
client.linear(w, bank)
if os.fork() == 0:
    try:
        client.linear(w, bank)
    except nc.Error as error:
        print(error.code.name, flush=True)
    client.close()
    os._exit(0)
os.wait()
print(client.linear(w, bank)[0, 0], client.traffic.socket_calls)
"""
    assert run_python(script, address).stdout == "FAILED_PRECONDITION\n32.0 3\n"
