"""The `narrowcast-torch` command. It imports PyTorch only after parsing the arguments."""

import argparse
import math
import os
import sys
from pathlib import Path
from typing import Any

from .._error import Error

# The flags that are passed on to `narrowcast quantize`: the name of the value, and the help.
_CONVERTER_FLAGS = {
    "--format": ("NAME", "nvfp4, fp4_planar or an FP8 format"),
    "--rule": ("NAME", "the scale rule of weights that no token reaches"),
    "--block": ("RxC", "the block size of an FP8 format"),
    "--include": ("PATTERN", "quantize only the matching weights; repeatable"),
    "--exclude": ("PATTERN", "skip the matching weights; repeatable"),
    "--override": ("PATTERN=FORMAT", "another format for the matching weights; repeatable"),
    "--target": ("LOADER", "transformers, vllm or sglang; repeatable"),
    "--architectures": ("FILE", "replaces the table of architectures"),
    "--allow-unportable": (None, "disable the loader compatibility rules"),
    "--activations": (None, "also write the input scales of NVFP4 layers, for W4A4"),
    "--force": (None, "overwrite an existing checkpoint"),
    "--no-sync": (None, "return before the output is flushed to disk"),
}
_SERVER_FLAGS = {
    "--server": ("ADDRESS", "run the solver on this server instead of an embedded one"),
    "--token-file": ("FILE", "the server's token; the default is NARROWCAST_TOKEN"),
    "--tls": (None, "use TLS"),
    "--tls-ca": ("FILE", "the certificate authority of the server's certificate"),
    "--tls-server-name": ("NAME", "the name to verify in that certificate"),
    "--client-cert": ("FILE", "the client certificate"),
    "--client-key": ("FILE", "the key of the client certificate"),
    "--insecure": (None, "allow sending the token without TLS"),
}


class _ForwardAction(argparse.Action):
    """Stores a flag's value, and appends the flag to `converter_flags`."""

    def __call__(self, _: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        is_switch, flag = self.nargs == 0, self.option_strings[0]
        setattr(namespace, self.dest, is_switch or value)
        flag = flag if is_switch else f"{flag}={value}"
        namespace.converter_flags = [*namespace.converter_flags, flag]


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 8:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 8, got {text!r}")
    return int(text)


def _parse_bits(text: str) -> float:
    try:
        bits = float(text)
    except ValueError:
        bits = math.nan
    if not 4 < bits <= 16:
        raise argparse.ArgumentTypeError(f"expected a number over 4 and up to 16, got {text!r}")
    return bits


def _parse_input_file(text: str) -> Path:
    if not os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"{text} is not a regular file")
    return Path(text)


def _parse_output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text} must be a file in a writable directory")
    return path


def _add_common_flags(parser: Any, token_count: int, token_help: str, needs_text: bool) -> None:
    parser.add_argument(
        "--text",
        type=_parse_input_file,
        action="append",
        required=needs_text,
        metavar="FILE",
        help="UTF-8 text, or *.jsonl with a `messages` or `text` key in each line; repeatable",
    )
    for flag, default, help in [
        ("--tokens", token_count, f"{token_help} (default: {token_count})"),
        ("--window", None, "the tokens in one sequence (default: 512)"),
    ]:
        parser.add_argument(flag, type=_parse_count, default=default, metavar="N", help=help)
    parser.add_argument("--device", default="auto", help="auto, or a PyTorch device such as cpu")
    parser.add_argument("--json", action="store_true", help="print the result as one object")


def _add_quantize_flags(parser: Any) -> None:
    parser.add_argument("input", metavar="IN", help="a model directory or a hub id")
    parser.add_argument("output", metavar="OUT", help="the output directory")
    _add_common_flags(parser, 65536, "the calibration tokens in total", needs_text=False)
    parser.add_argument(
        "--gradients",
        action="store_true",
        help="also run backward passes, for a lower loss in four to six times the time",
    )
    parser.add_argument(
        "--bits",
        type=_parse_bits,
        help="keep the most sensitive layers in FP8, up to this mean size per weight",
    )
    parser.add_argument(
        "--sensitivity",
        type=_parse_output_file,
        metavar="FILE",
        help="write each layer's sensitivity, for `narrowcast compare --sensitivity`",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan, without --bits")
    parser.set_defaults(converter_flags=[])
    for title, flags in ("conversion", _CONVERTER_FLAGS), ("server", _SERVER_FLAGS):
        group = parser.add_argument_group(title)
        for flag, (metavar, help) in flags.items():
            options = {"metavar": metavar} if metavar else {"nargs": 0, "default": False}
            group.add_argument(
                flag, action=_ForwardAction, required=flag == "--format", help=help, **options
            )


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="narrowcast-torch", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    help = "Quantize a model with calibration. Without --text, sample text from the model."
    _add_quantize_flags(commands.add_parser("quantize", help=help, description=help))
    help = "Measure KL divergence, perplexity and top-1 agreement against a reference model."
    evaluate = commands.add_parser("evaluate", help=help, description=help)
    evaluate.add_argument("reference", metavar="REFERENCE", help="a model directory or a hub id")
    evaluate.add_argument("candidates", metavar="CANDIDATE", nargs="+", help="likewise")
    _add_common_flags(evaluate, 16384, "the tokens scored in each file", needs_text=True)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _make_parser().parse_args(argv)
    try:
        import transformers

        from ._evaluate import run_evaluate
        from ._quantize import run_quantize

        transformers.logging.disable_progress_bar()
        (run_quantize if arguments.command == "quantize" else run_evaluate)(arguments)
        return 0
    except ImportError as error:
        message = f"{error}; install narrowcast's wheel again, with the extra [calibration]"
    except (Error, OSError, ValueError) as error:
        message = str(error)
    except KeyboardInterrupt:
        hint = "; run the same command to resume" if arguments.command == "quantize" else ""
        print(f"narrowcast-torch: interrupted{hint}", file=sys.stderr)
        return 130
    print(f"narrowcast-torch: {message}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
