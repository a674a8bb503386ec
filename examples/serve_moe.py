"""Generates text with a mixture-of-experts model whose converted weights are on a server.

narrowcast quantize MODEL MODEL-fp4 --format fp4_planar
narrowcast serve --weights MODEL-fp4 --preload
python examples/serve_moe.py MODEL-fp4 "Why is the sky blue?"
"""

import argparse

from transformers import AutoTokenizer

import narrowcast as nc
import narrowcast.torch

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("directory", help="the checkpoint that the server has in its --weights")
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument("--server", default="localhost:50051", help="host:port or unix:PATH")
parser.add_argument("--spread", action="store_true", help="spread the layers over replicas")
parser.add_argument("--tokens", type=int, default=64, help="maximum number of new tokens")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.directory)
chat = [{"role": "user", "content": arguments.prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

with nc.connect(arguments.server) as client:
    model = narrowcast.torch.from_pretrained(arguments.directory, client, spread=arguments.spread)
    local_count = sum(parameter.numel() for parameter in model.parameters())
    print(
        f"{len(model.offloaded.moved)} modules are on the server; {local_count} values are local."
    )
    tokens = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
print(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
