"""Calls to a server that is stopped with SIGSTOP, so that it neither reads nor disconnects."""

import signal

import grpc
import numpy as np
import pytest
from sdk_helpers import (
    connect_as,
    get_error_code,
    make_calls,
    parametrize_client_kinds,
    run_python,
    suspend_server,
)

from narrowcast._transport import liveness_probe

parametrize_shared_memory = pytest.mark.parametrize("shared_memory", [False, True])


@pytest.fixture
def short_probe_interval(monkeypatch):
    monkeypatch.setattr(liveness_probe, "_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(liveness_probe, "_TIMEOUT_SECONDS", 0.3)


@parametrize_client_kinds
@parametrize_shared_memory
def test_calls_end_at_deadline_and_client_closes(start_server, kind, shared_memory):
    server = start_server()
    options = {"shared_memory": shared_memory, "connect_timeout": 30}
    with connect_as(kind, server.address, **options) as (client, complete):
        calls = make_calls(client, complete)
        for call, expected in calls:
            assert np.array_equal(call(), expected)
        suspend_server(server)
        for call, _ in 2 * calls:  # The second round follows a write that is still blocked.
            assert get_error_code(call, timeout=0.1) == grpc.StatusCode.DEADLINE_EXCEEDED


@parametrize_client_kinds
def test_stream_that_waits_for_connection_ends_at_deadline(start_server, kind):
    server = start_server()
    with connect_as(kind, server.address, connect_timeout=30) as (client, complete):
        call_on_stream, _ = make_calls(client, complete)[0]
        server.stop()
        server.start()
        suspend_server(server)
        for _ in range(3):
            assert get_error_code(call_on_stream, timeout=0.1) == grpc.StatusCode.DEADLINE_EXCEEDED


@parametrize_client_kinds
@pytest.mark.parametrize(("call_index", "shared_memory"), [(0, False), (0, True), (2, False)])
def test_call_with_long_timeout_fails_as_unavailable(
    start_server, short_probe_interval, kind, call_index, shared_memory
):
    server = start_server()
    options = {"shared_memory": shared_memory, "connect_timeout": 0.5}
    with connect_as(kind, server.address, **options) as (client, complete):
        call, expected = make_calls(client, complete)[call_index]
        call()
        suspend_server(server)
        assert get_error_code(call, timeout=15) == grpc.StatusCode.UNAVAILABLE
        server.process.send_signal(signal.SIGCONT)
        client_channel = getattr(client, "_async_client", client)._connection.channel
        client_channel.connect_timeout = 30
        assert np.array_equal(call(), expected)


def test_process_exits_while_write_is_blocked(start_server):
    server = start_server()
    script = """
import os, signal, sys, numpy as np, narrowcast as nc
client, x = nc.connect(sys.argv[1], shared_memory=False), np.ones(8 << 20, np.float32)
client.cast(x, "i8")
os.kill(int(sys.argv[2]), signal.SIGSTOP)
try:
    client.cast(x, "i8", timeout=0.2)
except nc.Error as error:
    print(error.code.name)
"""
    process = run_python(script, server.address, str(server.process.pid), timeout=25)
    assert (process.returncode, process.stdout) == (0, "DEADLINE_EXCEEDED\n"), process.stderr
