"""Starts a server, then runs conformance or times cases through one SDK."""

import argparse
import functools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
from cases import parse_options
from report import SERVERS, SKIPPED_STATUS, print_timing


def time_cpp_sdk(address: str, cases: list[str]) -> None:
    with harness.start_process("transport_worker") as process:
        worker = harness.Worker(process)
        for case in cases:
            for path, option in ("auto", ""), ("region", " path=region"):
                sample = worker.make_sampler(remote=case, server=address, path=path, callers=1)
                print_timing(sample(), "C++ SDK", case + option)
                worker.send_request(clear=True)


def make_python_call(client: Any, case: str) -> Callable[[], object]:
    import numpy as np

    call, dtype, format_name, shape, *options = case.split()
    values = np.random.default_rng(1).standard_normal(65521, np.float32)
    rows, cols = map(int, shape.split("x"))
    settings = parse_options(options)

    def make_tensor(*shape: int) -> Any:
        return np.resize(client.cast(values, dtype), shape)

    if call == "mlp":
        expert_count, top_k = settings["experts"], settings["top_k"]
        return functools.partial(
            client.mlp,
            make_tensor(settings["m"], rows),
            gate_up=client.load(
                client.quantize(make_tensor(expert_count, 2 * cols, rows), format_name)
            ),
            down=client.load(client.quantize(make_tensor(expert_count, rows, cols), format_name)),
            experts=np.arange(settings["m"] * top_k).reshape(-1, top_k) % expert_count,
        )
    dense = make_tensor(rows, cols)
    if call == "quantize":
        return functools.partial(client.quantize, dense, format_name)
    quantized = client.quantize(dense, format_name)
    if call == "dequantize":
        return functools.partial(client.dequantize, quantized, dtype=dtype)
    return functools.partial(client.linear, dense[: settings["m"]], client.load(quantized))


def time_python_sdk(address: str, cases: list[str]) -> None:
    try:
        import narrowcast
    except ModuleNotFoundError as error:
        print(f"the Python SDK needs the module {error.name}")
        sys.exit(SKIPPED_STATUS)
    with narrowcast.connect(address) as client:
        for case in cases:
            call = make_python_call(client, case)
            call()
            print_timing(harness.make_sampler(call)(), "Python SDK", case)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=SERVERS)
    parser.add_argument("task", choices=["conformance", "cpp", "python"])
    parser.add_argument("cases", nargs="*")
    arguments = parser.parse_args()

    harness.BIN_DIRECTORY = Path(__file__).resolve().parent / "bin"
    program = harness.BIN_DIRECTORY / "narrowcast"
    flags = ["--listen=127.0.0.1:0", f"--device={arguments.server}"]
    with harness.start_process("narrowcast", "serve", *flags) as server:
        assert server.stdout
        if not (line := server.stdout.readline()):
            sys.exit("the server did not start")
        address = line.split()[-1]
        if arguments.task == "conformance":
            sys.exit(subprocess.call([program, "conformance", "--server", address]))
        time_sdk = time_cpp_sdk if arguments.task == "cpp" else time_python_sdk
        time_sdk(address, arguments.cases)


if __name__ == "__main__":
    main()
