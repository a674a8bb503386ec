"""Tests three replicas behind nginx, configured by the chart."""

import itertools
import json
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from cluster import SERVICE, Cluster, NameServer
from harness import ROOT, run_command, wait_until

import narrowcast as nc

BANK_MEMORY = 16 << 20
MAX_STREAM_LIFETIME_SECONDS = 20
BANK_LOADS_METRIC = "narrowcast_bank_loads_total"
LINEAR_CALLS_METRIC = 'narrowcast_calls_total{.*"OK".*"PlanarLinear.*}'


@pytest.fixture
def cluster(processes):
    with NameServer() as name_server:
        flags = f'args=["--bank-memory={BANK_MEMORY}", "--threads=1"]'
        cluster = Cluster(
            processes, name_server, "--set-json", flags, "--set", "drain.delaySeconds=1"
        )
        cluster.start_proxy()  # No pod name resolves yet, as during an install.
        yield cluster
        name_server.shutdown()


@pytest.fixture
def fleet(cluster):
    for ordinal in range(cluster.stateful_set["replicas"]):
        cluster.start_replica(ordinal)
    cluster.wait_for_replicas()
    return cluster


def sum_metric(fleet, pattern):
    return sum(fleet.get_metric(ordinal, pattern) for ordinal in fleet.replicas)


class Workload:
    """Makes calls through the proxy, and compares each result with that of a direct connection."""

    def __init__(self, direct_client, client):
        self.client = client
        rng = np.random.default_rng(7)
        self.activations = rng.standard_normal((2, 512), np.float32)
        self.banks = []
        total_bytes = 0
        while total_bytes < 2 * BANK_MEMORY:
            weights = rng.standard_normal((256, 512), np.float32)
            quantized = direct_client.quantize(weights, "block_fp8")
            expected = direct_client.linear(self.activations, quantized)
            self.banks.append((client.load(quantized), expected))
            total_bytes += quantized.data.nbytes + quantized.scales.nbytes
        # Large enough for several chunks, so that a replica failure can interrupt a message.
        self.weights = rng.standard_normal((1024, 2048), np.float32)
        self.quantized = direct_client.quantize(self.weights, "nvfp4")
        self.dequantized = direct_client.dequantize(self.quantized)

    def multiply(self, index):
        bank, expected = self.banks[index]
        assert np.array_equal(self.client.linear(self.activations, bank), expected)

    def multiply_any(self):
        self.multiply(random.randrange(len(self.banks)))

    def multiply_all(self):
        for index in range(len(self.banks)):
            self.multiply(index)

    def quantize(self):
        quantized = self.client.quantize(self.weights, "nvfp4")
        assert np.array_equal(quantized.data, self.quantized.data)
        assert np.array_equal(quantized.scales, self.quantized.scales)

    def dequantize(self):
        assert np.array_equal(self.client.dequantize(self.quantized), self.dequantized)

    @contextmanager
    def run_in_background(self):
        """Runs callers in background threads, and re-raises their errors on exit."""
        stop = threading.Event()

        def repeat_call(call):
            for count in itertools.count():
                if stop.is_set():
                    return count
                call()

        calls = [self.multiply_any] * 4 + [self.quantize, self.dequantize] * 2
        with ThreadPoolExecutor(len(calls)) as pool:
            callers = [pool.submit(repeat_call, call) for call in calls]
            try:
                yield
            finally:
                stop.set()
                counts = [caller.result() for caller in callers]
                print("call count of each Python caller:", counts)
        assert all(counts)


def replace_replica(fleet, ordinal, graceful):
    replica = fleet.replicas[ordinal]
    if graceful:
        replica.terminate()
        fleet.remove_dns_record(ordinal)
        assert replica.wait(30) == 0
    else:
        replica.kill()
        time.sleep(1)  # The DNS record still points to the killed replica.
        fleet.remove_dns_record(ordinal)
        time.sleep(1)
    fleet.start_replica(ordinal)
    wait_until(lambda: fleet.get_metric(ordinal, LINEAR_CALLS_METRIC) > 100)


@pytest.mark.parametrize("round_count", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_banks_stay_resident_and_calls_survive_replica_restart(fleet, client, round_count):
    with fleet.connect() as proxy_client:
        workload = Workload(client, proxy_client)
        for _ in range(2):
            workload.multiply_all()
        bank_counts = [fleet.get_metric(ordinal, "narrowcast_banks") for ordinal in fleet.replicas]
        print("banks on each replica:", bank_counts)
        assert sum(bank_counts) == sum_metric(fleet, BANK_LOADS_METRIC) == len(workload.banks)
        assert sum_metric(fleet, "narrowcast_bank_evictions_total") == 0

        # These callers use the C++ SDK. `narrowcast bench` exits with an error if any call fails.
        cases = ["linear bf16 block_fp8 256x256", "dequantize f32 nvfp4 1024x2048"]
        bench = ["narrowcast", "bench", "--server", fleet.address, *fleet.flags, "--json"]
        with workload.run_in_background():
            for round_index in range(round_count):
                cpp_callers = [
                    subprocess.Popen([*bench, "--seconds=4", case], stdout=subprocess.PIPE)
                    for case in cases
                ]
                time.sleep(0.7)
                replace_replica(fleet, round_index % 3, graceful=round_index % 4 == 3)
                for cpp_caller in cpp_callers:
                    report = cpp_caller.communicate(timeout=120)[0]
                    assert cpp_caller.returncode == 0
                    print("call count of a C++ caller:", json.loads(report)["cases"][0]["calls"])

        # A stream that opened during the outage stays on another replica until it expires.
        # After each bank is reloaded on its hashed replica, no further loads occur. The C++ callers
        # may have added one bank.
        time.sleep(MAX_STREAM_LIFETIME_SECONDS)
        for _ in range(2):
            workload.multiply_all()
        load_count = sum_metric(fleet, BANK_LOADS_METRIC)
        workload.multiply_all()
        assert sum_metric(fleet, BANK_LOADS_METRIC) == load_count
        last_ordinal = (round_count - 1) % 3
        bank_count = fleet.get_metric(last_ordinal, "narrowcast_banks")
        assert bank_count - bank_counts[last_ordinal] in (0, 1)


def test_proxy_verifies_certificates_and_replicas_verify_tokens(cluster, tmp_path):
    with pytest.raises(nc.Error, match="read its log .*the proxy reached no replica"):
        cluster.connect(connect_timeout=0.2)

    cluster.start_replica(0)
    cluster.wait_for_replicas()
    with pytest.raises(nc.Error) as error:
        cluster.connect(token="not-the-token-of-this-cluster")
    assert error.value.code == grpc.StatusCode.UNAUTHENTICATED
    probe = cluster.stateful_set["template"]["spec"]["containers"][0]["readinessProbe"]["grpc"]
    assert run_command(
        "narrowcast", "health", f"--health={cluster.replicas[0].host}:{probe['port']}"
    )

    # Restart the replica with the same name and token, but a certificate from a different CA.
    cluster.replicas[0].kill()
    run_command(ROOT / "deploy/make-credentials.sh", tmp_path / "other", SERVICE)
    (tmp_path / "other/token").write_text(cluster.credentials["token"])
    cluster.secret_directory = tmp_path / "other"
    cluster.start_replica(0)

    def is_certificate_rejected():
        with pytest.raises(nc.Error, match="the proxy reached no replica"):
            cluster.connect(connect_timeout=0.2)
        return "upstream SSL certificate verify error" in cluster.proxy.log.read_text()

    wait_until(is_certificate_rejected)


@pytest.mark.slow
def test_conformance_passes_through_proxy(cluster):
    cluster.stateful_set["template"]["spec"]["containers"][0]["args"] = ["serve"]
    for ordinal in range(3):
        cluster.start_replica(ordinal)
    cluster.wait_for_replicas()
    print(run_command("narrowcast", "conformance", "--server", cluster.address, *cluster.flags))
