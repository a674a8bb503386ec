"""`narrowcast-torch evaluate`: compares the predictions of models with those of a reference."""

import gc
import json
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ._checkpoint import resolve_directory
from ._models import (
    check_token_ids,
    get_model_class,
    get_window_length,
    load_config,
    load_tokenizer,
    select_device,
)
from ._progress import show_progress
from ._text import count_windows, read_windows

# Adjacent tokens are correlated, so the standard errors treat each segment as one sample.
_SEGMENT_TOKENS = 64
# compressed-tensors is absent, because its `dequantize` option fails on mixed formats.
_DEQUANTIZING_CONFIGS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def run_evaluate(arguments: Namespace) -> None:
    names = [arguments.reference, *arguments.candidates]
    directories = list(map(resolve_directory, names))
    configs = list(map(load_config, directories))
    sizes = [config.get_text_config().vocab_size for config in configs]
    for name, size in zip(names, sizes, strict=True):
        if size != sizes[0]:
            raise ValueError(f"{name} has a vocabulary of {size} tokens, expected {sizes[0]}")
    device, tokenizer = select_device(arguments.device), load_tokenizer(directories[0])
    length = get_window_length(configs[0], arguments.window)
    count = count_windows(arguments.tokens, length)
    texts = {p: read_windows(tokenizer, [p], count, length).to(device) for p in arguments.text}
    check_token_ids(torch.cat(list(texts.values())), configs[0])

    rows: list[dict[str, Any]] = []
    try:
        for row in _score_models(names, directories, texts):
            rows.append(row)
    finally:  # If a candidate fails, the results of the earlier ones are still printed.
        rows.sort(key=lambda row: arguments.text.index(Path(row["text"])))
        if rows:
            print(
                json.dumps({"results": rows}, indent=2) if arguments.json else _format_table(rows)
            )


def _score_models(
    names: list[str], directories: list[Path], texts: dict[Path, torch.Tensor]
) -> Iterator[dict[str, Any]]:
    """Yields a row for each model and text. The first model is the reference."""
    device = next(iter(texts.values())).device
    total = len(names) * sum(map(len, texts.values()))
    with torch.no_grad(), show_progress("evaluating", total) as progress:
        reference = _load_model(directories[0], device)
        reference_logits = _ReferenceLogits(reference)
        for index, (name, directory) in enumerate(zip(names, directories, strict=True)):
            model = _load_model(directory, device) if index else None
            for path, windows in texts.items():
                scores: list[torch.Tensor] = []
                for window in windows:
                    expected = reference_logits.compute(window)
                    actual = _compute_logits(model, window) if model else expected
                    parts = (x.split(_SEGMENT_TOKENS) for x in (expected, actual, window[1:]))
                    scores += map(score_tokens, *parts)
                    progress.update()
                summary = summarize_scores(torch.cat(scores, 1), name)
                yield {"text": str(path), "model": name, **summary}
            del model
            gc.collect()  # The hooks of a quantized model form reference cycles.


def _load_model(directory: Path, device: torch.device) -> Any:
    """Loads weights as transformers dequantizes them. A CPU then computes in f32."""
    config = load_config(directory)
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    options: dict[str, Any] = {"dtype": "auto"}
    if method in _DEQUANTIZING_CONFIGS:
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        config_class = getattr(transformers, _DEQUANTIZING_CONFIGS[method])
        options["quantization_config"] = config_class(dequantize=True)
    model, report = get_model_class(config).from_pretrained(
        directory, device_map=device, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"transformers finds no {missing[0]} in {directory}; "
            "if it is quantized, evaluate the output of `narrowcast dequantize`"
        )
    if method == "compressed-tensors":
        model.hf_quantizer.compressor.decompress_model(model)
    # `model.to` refuses a model from a quantized checkpoint, and would also round the buffers.
    dtype = torch.float32 if device.type == "cpu" else model.get_input_embeddings().weight.dtype
    for parameter in model.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.to(dtype)
    return model


def _compute_logits(model: Any, window: torch.Tensor) -> Any:
    return model(input_ids=window[None], use_cache=False).logits[0, :-1]


class _ReferenceLogits:
    """Caches the decoder's output for each window, which is far smaller than the logits."""

    def __init__(self, model: Any) -> None:
        self._model, self._decoder = model, model.get_decoder()
        self._forward, self._decoder.forward = self._decoder.forward, self._run_decoder
        self._outputs: dict[tuple[int, ...], Any] = {}

    def compute(self, window: torch.Tensor) -> Any:
        self._key = tuple(window.tolist())
        return _compute_logits(self._model, window)

    def _run_decoder(self, *args: Any, **kwargs: Any) -> Any:
        if self._decoder is self._model:
            return self._forward(*args, **kwargs)
        if self._key not in self._outputs:
            self._outputs[self._key] = self._forward(*args, **kwargs)
        return self._outputs[self._key]


def score_tokens(
    reference_logits: torch.Tensor, logits: torch.Tensor, next_tokens: torch.Tensor
) -> torch.Tensor:
    """Returns `[3, tokens]`: the KL from the reference, the loss, and the top-1 agreement."""
    expected, actual = reference_logits.float().log_softmax(-1), logits.float().log_softmax(-1)
    loss = -actual.gather(1, next_tokens[:, None])[:, 0]
    agreement = expected.argmax(-1) == actual.argmax(-1)
    # A token that the reference masks with -inf contributes nothing.
    terms = (expected - actual).mul_(expected.exp()).masked_fill_(expected.isneginf(), 0)
    return torch.stack([terms.sum(-1), loss, agreement.float()]).cpu().double()


def summarize_scores(scores: torch.Tensor, model_name: str) -> dict[str, Any]:
    if not scores.isfinite().all():
        raise ValueError(f"{model_name} computes logits that are not finite")
    token_count = scores.shape[1]
    means = scores.mean(1)
    segments = (scores - means[:, None]).tensor_split(max(token_count // _SEGMENT_TOKENS, 2), 1)
    sums = torch.stack([segment.sum(1) for segment in segments])
    errors = sums.std(0) * len(segments) ** 0.5 / token_count
    means[1] = means[1].exp()
    errors[1] *= means[1]
    summary: dict[str, Any] = {"tokens": token_count}
    for index, name in enumerate(["kl", "perplexity", "top1_agreement"]):
        summary[name] = {"mean": means[index].item(), "standard_error": errors[index].item()}
    return summary


def _format_table(rows: list[dict[str, Any]]) -> str:
    def format_metric(metric: dict[str, float], spec: str) -> str:
        return f"{metric['mean']:{spec}} ± {metric['standard_error']:{spec}}"

    table = [["text", "model", "tokens", "KL", "perplexity", "top-1 agreement"]]
    for row in rows:
        metrics = (row["kl"], ".4f"), (row["perplexity"], ".2f"), (row["top1_agreement"], ".1%")
        cells = [format_metric(*metric) for metric in metrics]
        table.append([row["text"], row["model"], str(row["tokens"]), *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    return "\n".join([*lines, "KL is in nats per token, and ± is one standard error."])
