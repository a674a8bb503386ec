"""Samples calibration text from the model itself."""

from contextlib import ExitStack
from typing import Any

import psutil
import torch
from transformers import GenerationConfig

from ._progress import show_progress
from ._streamed_model import Parameters, StreamedModel, Unit, run_unit

_CACHE_BYTES = 2 << 30  # The limit of the key-value cache, which sets the batch size.
_SEED = 0


def sample_windows(
    model: StreamedModel, tokenizer: Any, window_count: int, window_length: int
) -> torch.Tensor:
    """Returns token ids `[window_count, window_length]`, sampled at temperature 1.

    The weights stay loaded if they fit in half of the free memory. Otherwise each step reads them.
    """
    torch.manual_seed(_SEED)
    prompts = _make_prompts(tokenizer, window_count)
    step_count = window_length - prompts.shape[1]
    if step_count < 1:
        return prompts[:, :window_length]
    batches = prompts.split(max(_CACHE_BYTES // (window_length * _count_cache_bytes(model)), 1))
    # This replaces the model's own settings, such as a low temperature or an end-of-text token.
    model.model.generation_config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=step_count
    )
    is_resident = 4 * model.model.num_parameters() < _get_free_bytes(model.device) // 2
    loaded: dict[Unit, Parameters] = {}

    def call_unit(unit: Unit, *args: Any, **kwargs: Any) -> Any:
        if not is_resident:
            with model.load_unit(unit) as parameters:
                return run_unit(unit, parameters, None, *args, **kwargs)
        if unit not in loaded:
            loaded[unit] = stack.enter_context(model.load_unit(unit, upcast_all=True))
        return unit.forward(*args, **kwargs)

    def count_step(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        progress.update()
        return scores

    with ExitStack() as stack:
        stack.enter_context(model.intercept_units(call_unit))
        progress = stack.enter_context(show_progress("sampling text", len(batches) * step_count))
        windows = []
        for batch in batches:
            batch = batch.to(model.device)
            mask = torch.ones_like(batch)
            windows.append(
                model.model.generate(batch, attention_mask=mask, logits_processor=[count_step])
            )
    return torch.cat(windows).cpu()


def _make_prompts(tokenizer: Any, count: int) -> torch.Tensor:
    """Starts each window with a random token, so that the windows have different subjects."""
    # The ids of a BPE vocabulary are roughly in order of frequency.
    token_ids = sorted(set(range(tokenizer.vocab_size // 4)) - set(tokenizer.all_special_ids))
    prefix = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    indices = torch.randint(len(token_ids), (count,)).tolist()
    return torch.tensor([[*prefix, token_ids[index]] for index in indices])


def _count_cache_bytes(model: StreamedModel) -> int:
    """Estimates the size of one token's keys and values in f32."""
    config = model.model.config.get_text_config()
    head_count = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or config.hidden_size // head_count
    key_head_count = getattr(config, "num_key_value_heads", None) or head_count
    return int(2 * 4 * config.num_hidden_layers * key_head_count * head_size)


def _get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    return int(psutil.virtual_memory().available)
