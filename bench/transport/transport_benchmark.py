"""Benchmarks the transport against its targets, which are ratios within one run."""

import argparse
import contextlib
import importlib.util
import secrets
import socket
import threading
from functools import partial

import grpc
import harness
import numpy as np
from delay_proxy import start_delay_proxy
from google.protobuf.wrappers_pb2 import BytesValue
from harness import Sampler, Worker, make_sampler, print_header, print_row, run_samplers

import narrowcast as nc

SMALL_CASE = "linear bf16 block_fp8 256x256"
SMALL_CASE_BYTES = 512  # In each direction.
SMALL_MLP = "mlp bf16 block_fp8 256x128"
UPLOAD_BYTES = 96 << 20
UPLOAD_ROUND_TRIP = 0.02  # In seconds.
LARGE_BANK_SHAPE = "14336x4096"
PATHS = {"bytes": "TCP", "auto": "shared memory", "region": "in a region"}


def mark_if_missed(text: str, met: bool) -> str:
    return text if met else f"**{text} (missed)**"


class TransportBenchmark:
    def __init__(self, stack: contextlib.ExitStack, rounds: int) -> None:
        self.stack, self.rounds = stack, rounds
        self.worker = Worker(stack.enter_context(harness.start_process("transport_worker")))
        self.stock_worker = Worker(stack.enter_context(harness.start_process("transport_worker")))
        self.stock_address = self.stock_worker.send_request(serve=True)["address"]
        self.address = stack.enter_context(harness.start_server())
        self.make_cpp_sampler = partial(self.worker.make_sampler, server=self.address, callers=1)

    def make_stock_sampler(self, grow: bool, size: int) -> Sampler:
        options = ("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)
        channel = self.stack.enter_context(grpc.insecure_channel(self.stock_address, options))
        method = f"/stock.Stock/{'Grow' if grow else 'Shrink'}"
        call = channel.unary_unary(method, BytesValue.SerializeToString, BytesValue.FromString)
        request = BytesValue(value=b"x" * size)
        return make_sampler(lambda: call(request).value)

    def make_socket_sampler(self, request_bytes: int, response_bytes: int) -> Sampler:
        """Samples a TCP round trip without framing or computation."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            client = self.stack.enter_context(socket.create_connection(listener.getsockname()))
            server = listener.accept()[0]

        def serve_requests() -> None:
            request, response = bytearray(request_bytes), b"x" * response_bytes
            with server:
                while server.recv_into(request, 0, socket.MSG_WAITALL):
                    server.sendall(response)

        threading.Thread(target=serve_requests).start()
        request, response = b"x" * request_bytes, bytearray(response_bytes)

        def send_request() -> None:
            client.sendall(request)
            client.recv_into(response, 0, socket.MSG_WAITALL)

        return make_sampler(send_request)

    def make_codec_sampler(self, call: str, path: str) -> Sampler:
        client = self.stack.enter_context(nc.connect(self.address, shared_memory=path != "bytes"))
        shape = 4096, 4096
        weights = client.empty(shape, "f32") if path == "region" else np.empty(shape, np.float32)
        weights[...] = np.resize(np.random.default_rng(1).standard_normal(65521, np.float32), shape)
        if call == "quantize":
            return make_sampler(lambda: client.quantize(weights, "block_fp8"))
        tensor = client.quantize(weights, "block_fp8")
        if path != "region":
            tensor = nc.Quantized(tensor.format, shape, tensor.data.copy(), tensor.scales.copy())
        return make_sampler(lambda: client.dequantize(tensor))

    def make_throughput_sampler(self, **workload: object) -> Sampler:
        """Samples the elapsed seconds per completed call, over all callers."""
        index = self.worker.add_workload(**workload)

        def sample() -> float:
            load = self.worker.send_request(run=index, seconds=3 * harness.SAMPLE_SECONDS)
            return float(load["seconds"] / load["calls"])

        return sample

    def measure_codecs(self) -> None:
        columns = "Call", "SDK", "Path", "Time", "Compared with", "Speed", "Target"
        print_header("Quantize and Dequantize of 64 MiB", *columns)
        for call, grow, size in ("quantize", False, 64 << 20), ("dequantize", True, 16 << 20):
            case = f"{call} f32 block_fp8 4096x4096"
            samplers = {
                "kernel": self.worker.make_sampler(kernel=case),
                "C++": self.worker.make_sampler(stock=self.stock_address, grow=grow, bytes=size),
                "Python": self.make_stock_sampler(grow, size),
                "raw": self.make_socket_sampler(size, size * 4 if grow else size // 4),
            }
            for path in PATHS:
                samplers[f"C++ {path}"] = self.make_cpp_sampler(remote=case, path=path)
                samplers[f"Python {path}"] = self.make_codec_sampler(call, path)
            times = run_samplers(samplers, self.rounds)
            for sdk in "C++", "Python":
                for (path, name), target in zip(PATHS.items(), (4, 15, 0.8), strict=True):
                    time, baseline = times[f"{sdk} {path}"], times[sdk if target > 1 else "kernel"]
                    label = f"{'stock call' if target > 1 else 'bare kernel'}, {baseline}"
                    speedup = baseline.seconds / time.seconds
                    cell = mark_if_missed(f"{speedup:.2f}x", speedup >= target)
                    print_row(call.title(), sdk, name, time, label, cell, f"{target}x")
            raw, stock = times["raw"], times["C++"]
            cell = f"{stock.seconds / raw.seconds:.2f}x"
            print_row("Neither", "none", "a raw socket", raw, f"stock call, {stock}", cell, "none")
            self.worker.send_request(clear=True)

    def make_raw_samplers(self) -> dict[str, Sampler]:
        """Samples a blocking round trip of SMALL_CASE's payload to another process."""
        name = f"narrowcast-echo-{secrets.token_hex(8)}"
        self.stock_worker.send_request(echo=name)
        client = self.stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        client.connect(f"\0{name}")
        packet = bytes(SMALL_CASE_BYTES)
        return {
            "C++": self.worker.make_sampler(socket=name, bytes=len(packet)),
            "Python": make_sampler(lambda: (client.send(packet), client.recv(len(packet)))),
        }

    def measure_small_calls(self) -> None:
        client = self.stack.enter_context(nc.connect(self.address))
        tcp_client = self.stack.enter_context(nc.connect(self.address, shared_memory=False))
        weights = np.random.default_rng(1).standard_normal((256, 256), np.float32)
        bank = client.load(client.quantize(weights, "block_fp8"))
        down = client.load(client.quantize(weights[:, :128], "block_fp8"))
        rows = {"NumPy": client.cast(weights[:1], "bf16")}
        if importlib.util.find_spec("torch"):
            rows["torch"] = importlib.import_module("torch").from_numpy(weights[:1]).bfloat16()
        else:
            print("\nThe rows for torch tensors are skipped, because torch is not installed.")
        cases = {
            ("linear", "C++", "call socket"): self.make_cpp_sampler(remote=SMALL_CASE, path="auto"),
            ("linear", "C++", "TCP"): self.make_cpp_sampler(remote=SMALL_CASE, path="bytes"),
            ("mlp", "C++", "call socket"): self.make_cpp_sampler(remote=SMALL_MLP, path="auto"),
        }
        for library, row in rows.items():
            sdk = f"Python, {library}"
            cases["linear", sdk, "call socket"] = make_sampler(partial(client.linear, row, bank))
            call_mlp = partial(client.mlp, row, gate_up=bank, down=down)
            cases["mlp", sdk, "call socket"] = make_sampler(call_mlp)
        call_by_tcp = partial(tcp_client.linear, rows["NumPy"], bank)
        cases["linear", "Python, NumPy", "TCP"] = make_sampler(call_by_tcp)
        samplers = {str(case): sampler for case, sampler in cases.items()}
        times = run_samplers(samplers | self.make_raw_samplers(), 2 * self.rounds)
        columns = "Call", "SDK", "Path", "Round trip", "A raw unix socket", "Time ratio", "Target"
        print_header("One row of 256 values", *columns)
        for case in sorted(cases):
            call, sdk, path = case
            time, baseline = times[str(case)], times[sdk.partition(",")[0]]
            ratio, target = time.seconds / baseline.seconds, 2 if sdk == "C++" else 4
            has_target = call == "linear" and path != "TCP"
            cell = mark_if_missed(f"{ratio:.2f}x", ratio <= target or not has_target)
            print_row(*case, time, baseline, cell, f"{target}x" if has_target else "none")

    def measure_uploads(self) -> None:
        address = self.stack.enter_context(start_delay_proxy(self.address, UPLOAD_ROUND_TRIP))
        shape = UPLOAD_BYTES // 4096, 4096
        planes = np.zeros(UPLOAD_BYTES, np.uint8), np.zeros(UPLOAD_BYTES // 32, np.uint8)
        weights = nc.Quantized("mxfp8", shape, *planes)

        def make_upload_sampler(has_one_stream: bool) -> Sampler:
            client = self.stack.enter_context(nc.connect(address))
            if has_one_stream:
                client.info.limits.max_upload_streams = 1
            return make_sampler(lambda: client.drop(client.load(weights)))

        samplers = {
            "Python, on one stream": make_upload_sampler(has_one_stream=True),
            "Python": make_upload_sampler(has_one_stream=False),
            "C++": self.worker.make_sampler(upload=address, bytes=UPLOAD_BYTES),
        }
        times = run_samplers(samplers, self.rounds)
        title = (
            f"Load of {UPLOAD_BYTES >> 20} MiB at a round trip of {UPLOAD_ROUND_TRIP * 1e3:g} ms"
        )
        print_header(title, "SDK", "Time", "MiB/s", "Speed", "Target")
        baseline = times["Python, on one stream"]
        for sdk, time in times.items():
            rate = sum(plane.nbytes for plane in planes) / 2**20 / time.seconds
            speedup, has_target = baseline.seconds / time.seconds, time is not baseline
            cell = mark_if_missed(f"{speedup:.2f}x", speedup >= 4 or not has_target)
            print_row(sdk, time, f"{rate:.0f}", cell, "4x" if has_target else "none")

    def measure_batching(self) -> None:
        columns = "Format", "Batching on", "Off", "Bare kernel, M = 16", "On / off", "On / kernel"
        print_header(f"Rows per second for sixteen callers on a {LARGE_BANK_SHAPE} bank", *columns)
        make_remote = partial(self.make_throughput_sampler, path="auto", callers=16)
        with harness.start_server("--no-batching") as unbatched_address:
            for format in "block_fp8", "fp4_planar":
                case = f"linear bf16 {format} {LARGE_BANK_SHAPE}"
                samplers = {
                    "on": make_remote(remote=case, server=self.address),
                    "off": make_remote(remote=case, server=unbatched_address),
                    "kernel": self.make_throughput_sampler(kernel=f"{case} m=16"),
                }
                on, off, kernel = run_samplers(samplers, self.rounds).values()
                kernel = kernel._replace(seconds=kernel.seconds / 16)
                rates = [f"{1 / time.seconds:.0f} ±{time.spread:.0%}" for time in (on, off, kernel)]
                ratios = off.seconds / on.seconds, kernel.seconds / on.seconds
                met = ratios[0] >= 2 or ratios[1] >= 0.75
                print_row(format, *rates, *(mark_if_missed(f"{x:.2f}x", met) for x in ratios))
                self.worker.send_request(clear=True)
        print("\nThe target is either 2x batching off or 0.75x the kernel.")

    def measure_fairness(self) -> None:
        columns = "Its path", "Calls", "p50", "p99", "Target"
        print_header("Small calls during a 1 GiB Quantize", *columns)
        add_workload = partial(self.worker.add_workload, server=self.address, callers=1)
        for path, name in PATHS.items():
            small = add_workload(remote=SMALL_CASE, path=path)
            large = add_workload(remote="quantize f32 block_fp8 16384x16384", path=path)
            load = self.worker.send_request(run=small, background=large, seconds=1.5)
            p99 = mark_if_missed(f"{load['p99'] * 1e3:.2f} ms", load["p99"] < 0.01)
            print_row(name, load["calls"], f"{load['p50'] * 1e3:.2f} ms", p99, "10 ms")
            self.worker.send_request(clear=True)


def main() -> None:
    parts = {
        "codecs": TransportBenchmark.measure_codecs,
        "small": TransportBenchmark.measure_small_calls,
        "uploads": TransportBenchmark.measure_uploads,
        "batching": TransportBenchmark.measure_batching,
        "fairness": TransportBenchmark.measure_fairness,
    }
    parser = argparse.ArgumentParser(prog="./run bench --transport", description=__doc__)
    parser.add_argument("part", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=5, choices=range(2, 100), metavar="2..99")
    options = parser.parse_args()
    if unknown := set(options.part) - parts.keys():
        parser.error(f"part must be one of {', '.join(parts)}; got {', '.join(unknown)}")
    for name in options.part or parts:
        with contextlib.ExitStack() as stack:
            parts[name](TransportBenchmark(stack, options.rounds))


if __name__ == "__main__":
    main()
