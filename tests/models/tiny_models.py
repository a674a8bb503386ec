"""Two-layer transformers models with random weights, and the converter's commands."""

import subprocess

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TOKEN_IDS = torch.arange(3, 27).view(2, 12)
COMMON_OPTIONS = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
MODEL_OPTIONS = {
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    # As in the real model, the down projection is square, so its shape hides a transposition.
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 32,
        "intermediate_size": 64,
    },
    "deepseek_v3": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "llama": {"tie_word_embeddings": True},
    "llama4_text": {"num_local_experts": 4, "head_dim": 32, "intermediate_size_mlp": 96},
}


def make_model(model_type, seed=0, **options):
    torch.manual_seed(seed)
    options = COMMON_OPTIONS | MODEL_OPTIONS[model_type] | options
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **options))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "bias" in name or not parameter.any():
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def save_tokenizer(directory):
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w5 {{ messages[0].content }} w6"
    wrapper = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
    wrapper.save_pretrained(directory)


def convert_checkpoint(command, source, target, *flags):
    result = subprocess.run(["narrowcast", command, source, target, *flags], capture_output=True)
    assert result.returncode == 0, result.stderr
    return target


def write_quantized_model(model, directory, format, *flags, **save_options):
    """Returns the converted checkpoint, and the model that transformers loads from its values."""
    model.save_pretrained(directory / "source", **save_options)
    output = directory / "quantized"
    flags = f"--format={format}", "--no-sync", "--force", *flags
    convert_checkpoint("quantize", directory / "source", output, *flags)
    flags = "--dtype=f32", "--no-sync", "--force"
    dense_directory = convert_checkpoint("dequantize", output, directory / "dense", *flags)
    return output, AutoModelForCausalLM.from_pretrained(dense_directory, dtype=torch.float32)


def assert_same_logits(actual_model, expected_model):
    with torch.no_grad():
        actual, expected = actual_model(TOKEN_IDS).logits, expected_model(TOKEN_IDS).logits
    print(f"largest difference in logits: {(actual - expected).abs().max():.1e}")
    assert expected.std() > 0.5
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


class CallCounter:
    """Counts the calls of `linear` and `mlp` on a client."""

    def __init__(self, client, monkeypatch):
        self._counts = {"linear": 0, "mlp": 0}
        for name in self._counts:
            monkeypatch.setattr(client, name, self._wrap(name, getattr(client, name)))

    def _wrap(self, name, method):
        def call_method(*args, **kwargs):
            self._counts[name] += 1
            return method(*args, **kwargs)

        return call_method

    def count_calls(self, function, *args):
        """Returns the numbers of linear and Mlp calls that `function` makes without gradients."""
        self._counts.update(linear=0, mlp=0)
        with torch.no_grad():
            function(*args)
        return self._counts["linear"], self._counts["mlp"]
