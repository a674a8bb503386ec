"""Small random models, with a byte tokenizer, in the layouts of several families."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CONFIG = {"vocab_size": 264, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = CONFIG | {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 8}
VISION |= {"num_attention_heads": 2, "patch_size": 4}
LATENT_ATTENTION = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32}
LATENT_ATTENTION |= {"qk_nope_head_dim": 16, "v_head_dim": 32}
DEEPSEEK_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEEPSEEK_EXPERTS |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
PER_LAYER_INPUT = {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 32}

MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**LLAMA, tie_word_embeddings=True)),
    "qwen3_moe": lambda: tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**LLAMA, **QWEN_EXPERTS)),
    "qwen3_moe_stacked": lambda: MODELS["qwen3_moe"](),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**LLAMA, **EXPERTS)),
    "gpt_oss": lambda: tf.GptOssForCausalLM(tf.GptOssConfig(**LLAMA, **EXPERTS, **SLIDING)),
    "deepseek_v3": lambda: tf.DeepseekV3ForCausalLM(
        tf.DeepseekV3Config(**LLAMA, **LATENT_ATTENTION, **DEEPSEEK_EXPERTS)
    ),
    "llama4": lambda: tf.Llama4ForCausalLM(
        tf.Llama4TextConfig(**LLAMA, **EXPERTS, intermediate_size_mlp=128)
    ),
    "gemma3": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(text_config=LLAMA | SLIDING, vision_config=VISION, mm_tokens_per_image=4)
    ),
    "gemma4": lambda: tf.Gemma4ForCausalLM(
        tf.Gemma4TextConfig(**LLAMA, **SLIDING, **PER_LAYER_INPUT, global_head_dim=32)
    ),
    "phi3": lambda: tf.Phi3ForCausalLM(tf.Phi3Config(**LLAMA, pad_token_id=0)),
    "opt": lambda: tf.OPTForCausalLM(tf.OPTConfig(**CONFIG, ffn_dim=128)),
    "gpt_neox": lambda: tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**CONFIG, intermediate_size=128)),
    "bloom": lambda: tf.BloomForCausalLM(tf.BloomConfig(**CONFIG)),
}


def make_tokenizer():
    """Token 256 starts a text, and each other token is one byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    template = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", chat_template=template
    )


def save_model(name, directory):
    torch.manual_seed(0)
    model = MODELS[name]().to(torch.bfloat16)
    model.save_pretrained(
        directory, max_shard_size="100KB", save_original_format="stacked" not in name
    )
    make_tokenizer().save_pretrained(directory)
    return directory
