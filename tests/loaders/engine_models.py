"""The small models that the engines load, in the layouts in which they are published."""

import json
import re

from conversions import SHARD_NAME
from safetensors.torch import load_file, save_file
from small_models import MROPE, save_model

# The engines' attention backends need the head sizes of real models. The widths differ from one
# another, so that a transposed stack has another shape.
SIZES = {
    "hidden_size": 256,
    "out_hidden_size": 256,
    "intermediate_size": 384,
    "moe_intermediate_size": 384,
    "head_dim": 128,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts": 4,
    "n_routed_experts": 4,
    "max_position_embeddings": 1024,
}
MLA_SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
MLA_SIZES |= {"v_head_dim": 128, "num_key_value_heads": 4}
SIZES_BY_TYPE = {
    "llama": {},
    "qwen3_moe": {},
    "mixtral": {},
    "deepseek_v3": MLA_SIZES,
    "gpt_oss": {"head_dim": 64, "hidden_size": 512, "intermediate_size": 768},
    "gemma3": {},
    "llama4": {"moe_layers": [1], "interleave_moe_layer_step": 2},
    "qwen3_vl_moe": {
        "deepstack_visual_indexes": [0],
    },
}
# Published configs have these entries, which transformers omits and the engines read.
CONFIG_ENTRIES = {
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "qwen3_vl_moe": {
        "norm_topk_prob": True,
        "rope_parameters": MROPE | {"mrope_section": [24, 20, 20]},
    },
}


def save_engine_model(model_type, directory):
    save_model(model_type, directory, SIZES | SIZES_BY_TYPE[model_type])
    config = json.loads((directory / "config.json").read_text())
    config.get("text_config", config).update(CONFIG_ENTRIES.get(model_type, {}))
    (directory / "config.json").write_text(json.dumps(config))
    tensors = {}
    for name, tensor in load_file(directory / SHARD_NAME).items():
        if model_type == "gemma3":
            name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)
        is_transposed = model_type == "qwen3_vl_moe" and ".experts." in name
        tensors[name] = tensor.mT.contiguous() if is_transposed else tensor.clone()
    save_file(tensors, directory / SHARD_NAME, {"format": "pt"})
    return directory
