"""The benchmark cases and the peer implementations that each is compared with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import python_peers
from harness import Sampler, Worker

DENSE_DTYPES = ["bf16", "f16", "f32"]
NARROW_DTYPES = ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1", "e2m3", "e3m2", "e8m0", "hif8"]
GGML_TYPES = {"fp4_planar": "mxfp4", "nvfp4": "nvfp4"}
CODEC_SHAPE = (4096, 4096)
WEIGHT_SHAPE = (14336, 4096)
EXPERT_LAYER = "2048x768 experts=128 top_k=8"  # A layer of Qwen3-30B-A3B.


@dataclass
class Comparison:
    """Cases of `narrowcast bench`, and peers that perform the same operation."""

    name: str
    cases: list[str]
    peers: dict[str, Callable[[], Sampler]]


def make_sampler(worker: Worker, index: int) -> Sampler:
    return lambda: float(worker.send_request(sample=index)["seconds"])


def list_comparisons(worker: Worker, formats: list[str]) -> Iterator[Comparison]:
    def make_ggml_sampler(case: str, ggml_type: str) -> Sampler:
        return make_sampler(worker, worker.add_workload(make=case, ggml=ggml_type))

    codec_shape = "{}x{}".format(*CODEC_SHAPE)
    for call in ["quantize", "dequantize"]:
        for format in formats:
            for dtype in DENSE_DTYPES:
                name = f"{call} {dtype} {format}"
                cases = [f"{name} {codec_shape}"]
                if format == "hif8":
                    cases.append(f"{name}_rank {codec_shape}")
                peers = python_peers.make_codec_peers(call, dtype, format, CODEC_SHAPE)
                if format in GGML_TYPES and (call == "quantize" or dtype == "f32"):
                    peers["ggml"] = partial(make_ggml_sampler, cases[0], GGML_TYPES[format])
                if peers:
                    yield Comparison(name, cases, peers)

    pairs = [("f32", other) for other in ["bf16", "f16", *NARROW_DTYPES]]
    pairs += [("bf16", "f16"), ("bf16", "e4m3"), ("f16", "e5m2"), ("f64", "bf16"), ("i8", "bf16")]
    for pair in pairs:
        for source, target in [pair, pair[::-1]]:
            name = f"cast {source} {target}"
            peers = python_peers.make_cast_peers(source, target, CODEC_SHAPE)
            yield Comparison(name, [f"{name} {codec_shape}"], peers)

    for m in [1, 8, 64, 512]:
        shape = "{}x{} m={}".format(*WEIGHT_SHAPE, m)
        cases = [f"linear {dtype} {format} {shape}" for format in formats for dtype in DENSE_DTYPES]
        peers = python_peers.make_linear_peers(m, WEIGHT_SHAPE)
        for ggml_type in ["mxfp4", "nvfp4", "q8_0", "bf16", "f16"]:
            peers[f"ggml {ggml_type}"] = partial(make_ggml_sampler, cases[0], ggml_type)
        yield Comparison(f"linear m={m}", cases, peers)

    for m in [1, 64, 512]:
        cases = [f"mlp bf16 {format} {EXPERT_LAYER} m={m}" for format in GGML_TYPES]
        peers = {
            f"ggml {ggml_type}": partial(make_ggml_sampler, cases[0], ggml_type)
            for ggml_type in [*GGML_TYPES.values(), "bf16"]
        }
        yield Comparison(f"mlp m={m}", cases, peers)
