"""Ctrl-C, and other signals whose handlers raise, during calls of a blocking client."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from sdk_helpers import make_calls, run_python, suspend_server

import narrowcast as nc


@contextlib.contextmanager
def signal_main_thread(signal_number, handler):
    """Sends the signal after 0.1 s."""
    previous_handler = signal.signal(signal_number, handler)
    timer = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal_number))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        assert signal.signal(signal_number, previous_handler) is handler


def test_client_is_usable_after_1000_interrupts(start_server):
    directory = Path(__file__).parent
    script = (
        f"import sys; sys.path.insert(0, {str(directory)!r}); "
        "import interrupted_client; interrupted_client.main(sys.argv[1], 1020)"
    )
    process = run_python(script, start_server().address, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("interrupted") >= 1000


@pytest.mark.parametrize("shared_memory", [True, False])
def test_interrupt_ends_wait_on_every_path(start_server, shared_memory):
    server = start_server()
    with nc.connect(server.address, connect_timeout=30, shared_memory=shared_memory) as client:
        for call, expected in make_calls(client, lambda result: result):
            assert np.array_equal(call(), expected)
            suspend_server(server)
            with (
                signal_main_thread(signal.SIGINT, signal.default_int_handler),
                pytest.raises(KeyboardInterrupt),
            ):
                call()
            server.process.send_signal(signal.SIGCONT)
            assert np.array_equal(call(), expected)


def test_interrupt_does_not_fail_call_of_other_thread(start_server):
    def raise_timeout(signal_number, frame):
        raise TimeoutError("from the handler")

    server = start_server()
    with nc.connect(server.address, connect_timeout=30) as client, ThreadPoolExecutor(1) as pool:
        suspend_server(server)
        future = pool.submit(client.cast, 2.0, "i8")
        with (
            signal_main_thread(signal.SIGTERM, raise_timeout),
            pytest.raises(TimeoutError, match="from the handler"),
        ):
            client.cast(1.0, "i8")
        server.process.send_signal(signal.SIGCONT)
        assert future.result() == 2


def test_handler_that_returns_runs_during_call(start_server):
    server = start_server()
    with nc.connect(server.address) as client:
        suspend_server(server)
        with signal_main_thread(
            signal.SIGINT, lambda *_: server.process.send_signal(signal.SIGCONT)
        ):
            assert client.cast(3.0, "i8", timeout=20) == 3
