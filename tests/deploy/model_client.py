"""The PyTorch process of test_spread_model.py, whose own environment has no torch.

It reads one JSON request per line, and writes one response for each.
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import narrowcast as nc
from narrowcast.torch import from_pretrained, rebind


class ModelClient:
    def save_model(self, directory, layer_count):
        torch.manual_seed(0)
        config = Qwen3MoeConfig(
            vocab_size=256,
            hidden_size=128,
            num_hidden_layers=layer_count,
            num_attention_heads=2,
            num_key_value_heads=2,
            num_experts=16,
            num_experts_per_tok=2,
            moe_intermediate_size=128,
            initializer_range=0.1,
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(directory, max_shard_size="50MB")

    def load_model(self, directory, address, spread, token=None, ca=None, server_name=None):
        tls = ca and nc.Tls(ca=ca, server_name=server_name)
        client = nc.connect(address, token=token, tls=tls, timeout=60)
        self.model = from_pretrained(directory, client, spread=spread)

    def generate_tokens(self):
        """Returns the tokens, and the last logits, which any change of a layer would alter."""
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "no_repeat_ngram_size": 1}
        options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = self.model.generate(torch.tensor([[3, 4, 5]]), **options)
        return output.sequences[0].tolist(), output.logits[-1].tolist()

    def rebind_model(self):
        rebind(self.model)


if __name__ == "__main__":
    torch.set_num_threads(1)
    model_client = ModelClient()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(model_client, method)(**arguments)), flush=True)
