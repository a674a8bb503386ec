"""Generates text with a transformers model whose linear layers run on a server."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowcast as nc
import narrowcast.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or path")
parser.add_argument("--format", default="block_fp8", help="format of the weights")
parser.add_argument("--server", help="host:port or unix:PATH (default: start one)")
parser.add_argument("--tokens", type=int, default=64, help="maximum number of new tokens")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
chat = [{"role": "user", "content": arguments.prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

with nc.connect(arguments.server) as client:
    report = narrowcast.torch.offload(model, client, arguments.format)
    print(f"{len(report.moved)} layers are on the server, in {arguments.format}.")
    tokens = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
print(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
