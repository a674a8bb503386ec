"""A model with twice one replica's bank memory, spread over three replicas behind nginx."""

import json
import math
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from cluster import SERVICE, Cluster, NameServer
from harness import ROOT, run_command, wait_until

import narrowcast as nc

PYTORCH_PYTHON = ROOT / ".env/peers/bin/python"
LAYER_COUNT = 48
BANKS_PER_LAYER = 5  # q, k and v; o; and the experts' gate, up and down.
MLP_CALLS_METRIC = 'narrowcast_calls_total{.*"OK".*"Mlp.*}'

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTORCH_PYTHON.exists(), reason="needs the environment .env/peers"),
]


@pytest.fixture
def call_model(monkeypatch):
    """Returns a function that calls a method of ModelClient in its own process."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "client/python/src"))
    command = [PYTORCH_PYTHON, Path(__file__).with_name("model_client.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True) as process:

        def call_method(method, **arguments):
            print(json.dumps([method, arguments], default=str), file=process.stdin, flush=True)
            assert (line := process.stdout.readline()), f"{method} failed; see stderr"
            return json.loads(line)

        yield call_method
        process.kill()


@contextmanager
def generate_in_background(call_model, expected):
    stop = threading.Event()

    def generate_until_stopped():
        while not stop.is_set():
            assert call_model("generate_tokens") == expected

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(generate_until_stopped)
        try:
            yield future
        finally:
            stop.set()
            future.result()


def test_tokens_are_unchanged_through_replica_restart_and_reload(
    call_model, processes, start_server, tmp_path
):
    source, directory = tmp_path / "source", tmp_path / "quantized"
    call_model("save_model", directory=source, layer_count=LAYER_COUNT)
    convert = "narrowcast", "quantize", source, directory, "--format=block_fp8", "--force"
    run_command(*convert)
    address = start_server("--weights", directory).address
    call_model("load_model", directory=directory, address=address, spread=False)
    expected = call_model("generate_tokens")
    with nc.connect(address) as client:
        model_bytes = sum(math.prod(bank.shape) for bank in client.banks())  # One byte per code.

    flags = [f"--weights={directory}", f"--bank-memory={model_bytes // 2}", "--threads=1"]
    with NameServer() as name_server:
        fleet = Cluster(processes, name_server, "--set-json", f"args={json.dumps(flags)}")
        fleet.start_proxy()
        for ordinal in range(3):
            fleet.start_replica(ordinal)
        fleet.wait_for_replicas()

        def get_metrics(pattern):
            return [fleet.get_metric(ordinal, pattern) for ordinal in fleet.replicas]

        def wait_for_calls(ordinal, future):
            initial_count = fleet.get_metric(ordinal, MLP_CALLS_METRIC)
            wait_until(
                lambda: (
                    future.done()
                    or fleet.get_metric(ordinal, MLP_CALLS_METRIC) > initial_count + LAYER_COUNT
                )
            )

        credentials = {"token": fleet.credentials["token"], "server_name": SERVICE}
        credentials["ca"] = fleet.secret_directory / "ca.crt"
        call_model(
            "load_model", directory=directory, address=fleet.address, spread=True, **credentials
        )
        assert call_model("generate_tokens") == expected
        bank_counts = get_metrics("narrowcast_banks")
        print("banks on each replica:", bank_counts)
        assert all(count % BANKS_PER_LAYER == 0 for count in bank_counts)
        assert sum(bank_counts) == LAYER_COUNT * BANKS_PER_LAYER
        assert get_metrics("narrowcast_bank_loads_total") == bank_counts

        with generate_in_background(call_model, expected) as future:
            wait_for_calls(1, future)
            fleet.replicas[1].kill()
            fleet.remove_dns_record(1)
            wait_for_calls(0, future)
            fleet.start_replica(1)
            # Until the reload, a replaced file cannot be read, so every layer must be resident.
            wait_until(
                lambda: future.done() or fleet.get_metric(1, "narrowcast_banks") == bank_counts[1]
            )
            wait_for_calls(1, future)

            run_command(*convert)  # The same weights, in new files.
            for replica in fleet.replicas.values():
                replica.send_signal(signal.SIGHUP)
            for ordinal, replica in fleet.replicas.items():
                wait_until(lambda replica=replica: get_reload_count(fleet, replica) == 1)
                wait_for_calls(ordinal, future)
        call_model("rebind_model")
        assert call_model("generate_tokens") == expected
        name_server.shutdown()


def get_reload_count(fleet, replica):
    with nc.connect(f"{replica.host}:50051", **fleet.credentials) as client:
        return client.info.reload_count
