"""The benchmark cases, in the syntax of gpu_bench."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    codec: str
    host: list[str]
    weights: list[str]
    mlp_blocks: list[str]
    row_counts: list[int]


SIZES = {
    "full": Sizes(
        codec="8192x8192",
        host=["16x256", "4096x4096"],
        weights=["14336x4096", "4096x14336", "4096x4096"],
        mlp_blocks=["2048x768 experts=128 top_k=8", "4096x14336"],
        row_counts=[1, 16, 64, 512, 4096],
    ),
    "small": Sizes("128x128", ["128x128"], ["128x256"], ["64x128 experts=4 top_k=2"], [1, 49]),
}


@dataclass(frozen=True)
class CaseLists:
    linear: list[str]
    mlp: list[str]
    codecs: list[str]  # The first case is a plain copy.
    host: list[str]


def parse_options(options: list[str]) -> dict[str, int]:
    """Parses the trailing tokens of a case, such as `m=16`."""
    return {name: int(value) for name, value in (option.split("=") for option in options)}


def make_case_lists(formats: list[str], sizes: Sizes) -> CaseLists:
    """Every format gets the first weight shape. The first FP8 and FP4 formats get the others."""
    fp8_format, fp4_format = (next(name for name in formats if x in name) for x in ("fp8", "fp4"))

    def make_linear_cases(shape: str, names: list[str]) -> list[str]:
        return [f"linear bf16 {name} {shape} m={m}" for name in names for m in sizes.row_counts]

    linear = make_linear_cases(sizes.weights[0], formats)
    for shape in sizes.weights[1:]:
        linear += make_linear_cases(shape, [fp8_format, fp4_format])

    codecs = ["cast f32 f32"]
    codecs += [f"{call} bf16 {name}" for call in ("quantize", "dequantize") for name in formats]
    codecs += [f"quantize f32 {fp8_format}", "cast f32 bf16", "cast bf16 e4m3", "cast e4m3 bf16"]

    host_calls = [f"quantize bf16 {fp8_format}", f"dequantize bf16 {fp4_format}"]
    host = [f"{call} {shape}" for call in host_calls for shape in sizes.host]
    host.append(f"linear bf16 {fp4_format} {sizes.weights[0]} m=1")
    host.append(f"mlp bf16 {fp4_format} {sizes.mlp_blocks[0]} m=1")
    return CaseLists(
        linear=linear,
        mlp=[
            f"mlp bf16 {name} {block} m={m}"
            for block in sizes.mlp_blocks
            for name in (fp8_format, fp4_format)
            for m in sizes.row_counts
        ],
        codecs=[f"{call} {sizes.codec}" for call in codecs],
        host=host,
    )
