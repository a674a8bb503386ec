"""Builds a small random model of any transformers model type, and runs it."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

MAX_PARAMETER_COUNT = 60_000_000
LAYER_COUNT = 2
EXPERT_COUNT = 16
VOCABULARY_SIZE = 256

# Each value replaces the config attributes in its key, where the default config has them.
SMALL_VALUES = {
    "hidden_size d_model n_embd dim embedding_size embed_dim word_embed_proj_dim emb_dim "
    "out_hidden_size projection_dim lru_width attention_hidden_size hidden_dim": 128,
    "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size dff": 256,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank": 128,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers": LAYER_COUNT,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads num_kv_heads "
    "decoder_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads "
    "index_n_heads": 4,
    "head_dim d_kv kv_channels linear_key_head_dim linear_value_head_dim v_head_dim "
    "global_head_dim index_head_dim": 32,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size "
    "mamba_chunk_size chunk_size": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": EXPERT_COUNT,
    "num_experts_per_tok moe_k moe_topk top_k_experts moe_top_k": 2,
    "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers": 1,
    "vocab_size vocab_size_per_layer_input decoder_vocab_size": VOCABULARY_SIZE,
}
SMALL_CONFIG = {key: value for keys, value in SMALL_VALUES.items() for key in keys.split()}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
MLA = {"head_dim": 16, "qk_head_dim": 32}
HYBRID_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
SIGLIP_TOWER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": LAYER_COUNT}
SIGLIP_TOWER |= {"num_attention_heads": 2, "vision_use_head": False}
# Keyed by the model_type of a config or of a nested config.
OVERRIDES = {
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 32, "attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": MLA | {"num_experts_per_tok": 2},
    "deepseek_v3": MLA,
    "deepseek_v32": MLA,
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_head": 32},
    "gemma3": {"vision_config": SIGLIP_TOWER},
    "gemma3n_text": {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 128},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": EXPERT_COUNT,
        "top_k_experts": 2,
        "moe_intermediate_size": 128,
        "hidden_size_per_layer_input": 128,
    },
    "glm4_moe_lite": MLA,
    "glm4v_moe_text": {"rope_parameters": MROPE | {"mrope_section": [2, 3, 3]}},
    "glm4v_text": {"rope_parameters": MROPE},
    "glm_moe_dsa": MLA,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "layer_types": ["mamba", "attention"],
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {
        "vision_output_dim": 128,
        "projector_input_dim": 128,
        "projector_output_dim": 128,
    },
    "longcat_flash": MLA | {"zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "moe", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
    },
    "olmo_hybrid": HYBRID_LAYERS,
    "qwen2_5_vl_text": {"rope_parameters": MROPE},
    "qwen2_vl_text": {"rope_parameters": MROPE},
    "qwen3_5_moe_text": HYBRID_LAYERS,
    "qwen3_5_text": HYBRID_LAYERS,
    "qwen3_next": HYBRID_LAYERS,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
}
CLASS_MAPPINGS = [
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]


def shrink_config(config, sizes):
    """Returns constructor arguments for a small config of the same class as `config`."""
    defaults = config.to_dict()
    layer_count = defaults.get("num_hidden_layers")
    arguments = {}
    for key, value in defaults.items():
        nested = vars(config).get(key)
        is_derived = value is None and key in ("num_key_value_heads", "head_dim")
        if isinstance(nested, transformers.PreTrainedConfig):
            arguments[key] = shrink_config(nested, sizes) | {"model_type": nested.model_type}
        elif key in sizes and (isinstance(value, type(sizes[key])) or is_derived):
            arguments[key] = sizes[key]
        elif isinstance(value, list) and len(value) == layer_count:
            is_size = key in sizes
            arguments[key] = [sizes[key]] * 2 if is_size else [value[0], value[-1]]
        elif key.endswith("token_id") and isinstance(value, int) and value >= VOCABULARY_SIZE:
            arguments[key] = 1 if key == "pad_token_id" else VOCABULARY_SIZE - 1
    return arguments | OVERRIDES.get(config.model_type, {})


def get_model_class(model_type):
    class_name = next(names[model_type] for names in CLASS_MAPPINGS if model_type in names)
    return getattr(transformers, class_name if isinstance(class_name, str) else class_name[0])


def save_model(model_type, directory, sizes):
    """Saves a seeded bf16 model in `directory`. The dict `sizes` overrides SMALL_CONFIG."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**shrink_config(config_class(), SMALL_CONFIG | sizes))
    model_class = get_model_class(model_type)
    with torch.device("meta"):
        parameter_count = model_class(config).num_parameters()
    if parameter_count > MAX_PARAMETER_COUNT:
        raise ValueError(f"parameter_count={parameter_count} exceeds {MAX_PARAMETER_COUNT}")
    torch.manual_seed(0)
    model = model_class(config)
    for parameter in model.parameters():
        if parameter.dim() >= 2 and not (parameter.isfinite().all() and parameter.std() > 1e-6):
            torch.nn.init.normal_(parameter, std=0.02)
        elif parameter.dim() == 1:
            # Noise makes a reinitialized bias or norm weight differ from the stored one.
            parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
    model.to(torch.bfloat16).save_pretrained(directory)
    return directory


def compute_logits(model):
    generator = torch.Generator().manual_seed(1)
    token_ids = torch.randint(3, 100, (2, 16), generator=generator)
    torch.manual_seed(2)  # Some models mask their input at random.
    config = model.config
    inputs = {"input_ids": token_ids}
    if config.model_type == "whisper":
        shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {"input_features": torch.randn(shape, generator=generator).bfloat16()}
    elif model.main_input_name == "pixel_values" or config.model_type in ("clip", "siglip"):
        size = getattr(config, "vision_config", config).image_size
        inputs = inputs if hasattr(config, "text_config") else {}
        inputs["pixel_values"] = torch.randn(2, 3, size, size, generator=generator).bfloat16()
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = token_ids
    with torch.no_grad():
        return model(**inputs)[0].float()
