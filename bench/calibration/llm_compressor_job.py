"""Quantizes a model's weights with llm-compressor's GPTQ, on `narrowcast-torch`'s token windows."""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from narrowcast.calibration._text import read_windows

WINDOW_LENGTH = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--scheme", required=True, choices=["NVFP4A16", "MXFP4A16"])
    parser.add_argument("--observer", help="the weight observer; llm-compressor's default if unset")
    parser.add_argument("--text", type=Path, action="append", required=True)
    parser.add_argument("--tokens", type=int, required=True)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.input)
    window_count = arguments.tokens // WINDOW_LENGTH
    windows = read_windows(tokenizer, arguments.text, window_count, WINDOW_LENGTH)
    columns = {"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}
    # On a CPU without bf16 instructions, f32 is llm-compressor's fastest configuration.
    model = AutoModelForCausalLM.from_pretrained(arguments.input, dtype=torch.float32)
    recipe = GPTQModifier(
        targets="Linear",
        scheme=arguments.scheme,
        ignore=["lm_head"],
        weight_observer=arguments.observer,
    )
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict(columns),
        recipe=recipe,
        max_seq_length=WINDOW_LENGTH,
        num_calibration_samples=len(windows),
    )
    model.save_pretrained(arguments.output, save_compressed=True)
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
