"""Benchmarks the CPU kernels against other libraries. Run it with ./run bench --peers."""

import argparse
import logging
import os
import re
import statistics
import sys
import time
from importlib.metadata import version
from pathlib import Path

import harness
import report
import torch
from comparisons import Comparison, list_comparisons, make_sampler
from harness import Sampler, Worker, summarize_samples
from report import Result

ROOT = Path(__file__).resolve().parents[2]
# Lets the threads of the previous sampler stop spinning.
SETTLE_SECONDS = 0.01


class ComparisonRunner:
    def __init__(self, worker: Worker, rounds: int) -> None:
        self.worker, self.rounds = worker, rounds
        self.results: list[Result] = []
        self.rooflines: list[dict[str, float]] = []
        self.skipped: dict[str, list[str]] = {}

    def prepare_peers(self, comparison: Comparison) -> dict[str, Sampler]:
        peers = {}
        for name, prepare in comparison.peers.items():
            try:
                peers[name] = prepare()
            except RuntimeError as error:
                self.skipped.setdefault(name, []).append(comparison.name)
                print(f"Skipped {name}: {str(error).splitlines()[0]}", file=sys.stderr)
        return peers

    def run_comparison(self, comparison: Comparison) -> None:
        self.worker.send_request(clear=True)
        indices = {case: self.worker.add_workload(make=case) for case in comparison.cases}
        peers = self.prepare_peers(comparison)
        samplers = {case: make_sampler(self.worker, i) for case, i in indices.items()} | peers
        samples: dict[str, list[float]] = {name: [] for name in samplers}
        if not set(peers) - set(report.ROUNDS_TO_INT8):
            return  # No peer can be the best peer; format_heading lists those that failed.
        for _ in range(self.rounds):
            self.rooflines.append(self.worker.send_request(ceilings=True))
            for name, sample in samplers.items():
                samples[name].append(sample())
                time.sleep(SETTLE_SECONDS)
        timings = {name: summarize_samples(samples[name]) for name in peers}
        for case, index in indices.items():
            limit = self.worker.send_request(limit=index)
            timing = summarize_samples(samples[case])
            result = Result(case, timing, limit["seconds"], limit["name"], timings)
            self.results.append(result)
            speedup = f"{result.get_speedup(result.best_peer):.2f}x {result.best_peer}"
            print(f"{case}: {timing}, {result.roofline_share}, {speedup}", file=sys.stderr)

    def format_heading(self, device: str) -> str:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        rates = {key: [sample[key] / 1e9 for sample in self.rooflines] for key in self.rooflines[0]}
        median = {key: statistics.median(samples) for key, samples in rates.items()}
        libraries = ["torch", "torchao", "ml_dtypes", "en_dtypes"]
        return (
            f"# CPU kernels and peer libraries: {device}\n\n"
            f"Written by `./run bench --peers --write`; [performance.md](../performance.md) has "
            f"the method. Times are medians of {self.rounds}. Ratios below 1 are bold.\n\n"
            f"- CPU: {model[1] if model else os.uname().machine}.\n"
            f"- Ceilings: read {median['read']:.0f} GB/s, write {median['write']:.0f} GB/s, copy "
            f"{median['copy']:.0f} GB/s, FMA {median['flops']:.0f} GFLOP/s.\n"
            f"- Peers: {', '.join(f'{name} {version(name)}' for name in libraries)}.\n"
            f"- PyTorch's instruction set: {torch.backends.cpu.get_cpu_capability()}.\n"
        ) + "".join(
            f"- {name} failed to run in: {'; '.join(names)}.\n"
            for name, names in self.skipped.items()
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench --peers", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex, such as '^cast f32'")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cpu-level", default="", help="of narrowcast; defaults to the best")
    parser.add_argument("--rounds", type=int, default=5, choices=range(2, 100), metavar="2..99")
    parser.add_argument("--write", action="store_true", help="update docs/performance/")
    options = parser.parse_args()
    if options.write and options.filter:
        parser.error("--write replaces every table, so it cannot be used with a filter")

    logging.disable()  # Suppresses torch.compile's long logs; prepare_peers reports failures.
    torch.set_num_threads(options.threads)
    with harness.start_process("bench_worker", str(options.threads), options.cpu_level) as process:
        runner = ComparisonRunner(Worker(process), options.rounds)
        device = runner.worker.send_request(clear=True)["device"]
        for comparison in list_comparisons(runner.worker, harness.fetch_formats()):
            if re.search(options.filter, comparison.name):
                runner.run_comparison(comparison)
    if not runner.results:
        parser.error("the filter matches no name, such as 'quantize bf16 nvfp4' or 'linear m=8'")

    text = report.format_markdown(runner.format_heading(device), runner.results)
    print(text)
    if options.write:
        page = ROOT / "docs/performance" / f"{device.split(',')[0]}.md"
        page.parent.mkdir(exist_ok=True)
        page.write_text(text)
        page.with_suffix(".svg").write_text(report.render_chart(runner.results))


if __name__ == "__main__":
    main()
