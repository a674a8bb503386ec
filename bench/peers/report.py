"""Markdown tables and an SVG chart from the results of compare.py."""

import math
from dataclasses import dataclass
from html import escape

from comparisons import GGML_TYPES
from harness import Timing

# For these weight types, ggml rounds activations to int8, which exceeds narrowcast's error bounds.
ROUNDS_TO_INT8 = ("ggml mxfp4", "ggml nvfp4", "ggml q8_0")
CODEC_COLUMNS = {"quantize": "From Format", "dequantize": "To Format", "cast": "From To"}


def format_ms(timing: Timing) -> str:
    return f"{float(f'{timing.seconds * 1e3:.3g}'):g} ±{timing.spread:.0%}"


@dataclass
class Result:
    case: str
    timing: Timing
    min_seconds: float
    bottleneck: str
    peers: dict[str, Timing]

    @property
    def tokens(self) -> list[str]:
        return self.case.split()

    @property
    def roofline_share(self) -> str:
        return f"{self.min_seconds / self.timing.seconds:.0%} of {self.bottleneck}"

    @property
    def best_peer(self) -> str:
        """The fastest peer that does not round activations to int8."""
        names = [name for name in self.peers if name not in ROUNDS_TO_INT8]
        return min(names, key=lambda name: self.peers[name].seconds)

    def get_speedup(self, peer: str) -> float:
        return self.peers[peer].seconds / self.timing.seconds

    def format_speedup(self, peer: str) -> str:
        if peer not in self.peers:
            return ""
        speedup = self.get_speedup(peer)
        return f"{speedup:.2f}x" if speedup >= 1 else f"**{speedup:.2f}x**"


def format_table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_codec_table(results: list[Result], columns: list[str]) -> str:
    rows = []
    for result in results:
        peer = result.best_peer
        cells = [*result.tokens[1:3], format_ms(result.timing), result.roofline_share]
        rows.append([*cells, peer, format_ms(result.peers[peer]), result.format_speedup(peer)])
    return format_table([*columns, "ms", "Ceiling", "Best peer", "Its ms", "Ratio"], rows)


def format_linear_tables(results: list[Result]) -> str:
    """Formats the results for one M. Each format is compared with the closest ggml type."""
    rows = []
    for result in results:
        _, dtype, format, *_ = result.tokens
        ggml_type = GGML_TYPES.get(format, "q8_0")
        speedups = map(result.format_speedup, [result.best_peer, f"ggml {ggml_type}"])
        rows.append([format, dtype, format_ms(result.timing), result.roofline_share, *speedups])
    peer = results[0].best_peer
    header = ["Format", "Activations", "ms", "Ceiling", f"To {peer}", "To ggml, int8"]
    peers = [[name, format_ms(timing)] for name, timing in results[0].peers.items()]
    return f"{format_table(header, rows)}\n{format_table(['Peer', 'ms'], peers)}"


def format_markdown(heading: str, results: list[Result]) -> str:
    parts = [heading]
    for call, columns in CODEC_COLUMNS.items():
        if rows := [result for result in results if result.tokens[0] == call]:
            title = f"## {call.capitalize()}, {rows[0].tokens[3]}\n"
            parts += [title, format_codec_table(rows, columns.split())]
    products: dict[str, list[Result]] = {}
    for result in results:
        call, _, _, *shape, m = result.tokens
        if call not in CODEC_COLUMNS:
            title = f"## {call.capitalize()}, {' '.join(shape)}, M = {m[2:]}\n"
            products.setdefault(title, []).append(result)
    for title, rows in products.items():
        parts += [title, format_linear_tables(rows)]
    return "\n".join(parts)


def render_chart(results: list[Result]) -> str:
    """Plots the speedup of each bf16 case over its best peer on a logarithmic axis."""
    plotted = [
        result
        for result in results
        if result.tokens[1] == "bf16"
        and (result.tokens[0] in CODEC_COLUMNS or result.tokens[2] in ("block_fp8", "fp4_planar"))
    ]
    axis_x, octave_width, row_height = 310, 55, 19
    height = row_height * len(plotted) + 56
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="18" font-weight="bold">Speed over the best peer, on bf16 values</text>',
    ]
    for power in range(7):
        x = axis_x + power * octave_width
        parts.append(f'<path d="M{x} 28V{height - 22}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{height - 8}" text-anchor="middle">{2**power}x</text>')
    for i, result in enumerate(plotted):
        y, speedup = 32 + i * row_height, result.get_speedup(result.best_peer)
        end = axis_x + round(math.log2(speedup) * octave_width)
        label = escape(" ".join([result.tokens[0], result.tokens[2], *result.tokens[4:][-1:]]))
        annotation = escape(f"{speedup:.1f}x {result.best_peer}")
        color = "#2b6cb0" if speedup >= 1 else "#c53030"
        parts += [
            f'<text x="10" y="{y + 11}">{label}</text>',
            f'<path d="M{axis_x} {y + 7}H{end}" stroke="{color}" stroke-width="13"/>',
            f'<text x="{max(axis_x, end) + 6}" y="{y + 11}">{annotation}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
