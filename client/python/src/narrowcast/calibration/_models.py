"""Selects the transformers class, tokenizer and device for a model directory."""

from pathlib import Path
from typing import Any

import torch
import transformers


def select_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"--device {name} is not available ({reason}); use auto or cpu") from None


def load_config(directory: Path) -> Any:
    return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)


def load_tokenizer(directory: Path) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    if not tokenizer("text", add_special_tokens=False).input_ids:
        raise ValueError(f"{directory} has no tokenizer; copy the model's tokenizer files into it")
    return tokenizer


def get_model_class(config: Any) -> Any:
    """Prefers the class that saved the checkpoint, because its parameters have the same names."""
    if not config.is_encoder_decoder:
        for name in config.architectures or []:
            model_class = getattr(transformers, name, None)
            if model_class and model_class.can_generate():
                return model_class
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not any(
            "Masked" in name for name in config.architectures or []
        ):
            return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    raise ValueError(
        f"expected a decoder-only language model, got the type {config.model_type}; "
        "`narrowcast quantize` converts it without calibration"
    )


def get_window_length(config: Any, requested: int | None) -> int:
    """Returns `requested`, or by default 512 tokens or the model's whole context if shorter."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 31
    if requested and requested > limit:
        raise ValueError(f"--window must be at most the model's context, {limit}; got {requested}")
    return requested or min(limit, 512)


def check_token_ids(windows: torch.Tensor, config: Any) -> None:
    size, largest = config.get_text_config().vocab_size, int(windows.max())
    if largest >= size:
        raise ValueError(
            f"the tokenizer gave the token id {largest}, but the model's vocab_size is {size}; "
            "copy the model's own tokenizer files into its directory"
        )
