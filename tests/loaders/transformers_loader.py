"""Loads a checkpoint with transformers, and compares it with the output of `dequantize`."""

import contextlib
import functools
import types
from unittest import mock

import torch
import transformers
from compressed_tensors.quantization import disable_quantization
from conversions import MAX_WEIGHT_ERROR, compute_relative_error, convert, read_quantization_config
from small_models import compute_logits, get_model_class
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

MAX_LOGIT_ERROR = 0.05  # The relative L2 error against the dequantized model.

transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def decode_fp8(codes, scales, block):
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return (codes.float() * scales[..., : codes.shape[-2], : codes.shape[-1]]).bfloat16()


def multiply_fp8(activations, codes, scales, block_size, *_, **__):
    weight = decode_fp8(codes, scales, block_size).to(activations.dtype)
    return torch.nn.functional.linear(activations, weight)


def multiply_fp8_groups(activations, codes, scales, *, tokens_per_expert, block_size, **_):
    groups = activations.split(tokens_per_expert.long().tolist())
    operands = zip(groups, codes, scales, strict=True)
    return torch.cat([multiply_fp8(*operand, block_size) for operand in operands])


@contextlib.contextmanager
def mock_fp8_device():
    """Selects the branch that keeps FP8 codes, with weight-only products for its GPU kernels."""
    kernels = types.SimpleNamespace(matmul=multiply_fp8, grouped_matmul=multiply_fp8_groups)
    with (
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        mock.patch.object(finegrained_fp8, "load_finegrained_fp8_kernel", lambda: kernels),
    ):
        yield


def load_model(model_type, directory):
    model, loading_info = get_model_class(model_type).from_pretrained(
        directory, dtype=torch.bfloat16, output_loading_info=True
    )
    # A tied head has a scale that it never uses. Any other missing scale changes a weight's values.
    missing_keys = [key for key in loading_info["missing_keys"] if not key.endswith("_scale_inv")]
    assert not missing_keys, f"missing: {sorted(missing_keys)[:3]}"
    return model


@functools.lru_cache(maxsize=1)
def load_source_weights(model_type, directory):
    return load_model(model_type, directory).state_dict()


def get_dense_weight(weights, key, block):
    """Returns what the dense model calls `key`, from a quantized model's state dict."""
    if f"{key}_scale_inv" in weights and weights[key].element_size() == 1:
        return decode_fp8(weights[key], weights[f"{key}_scale_inv"], block)
    module, _, leaf = key.rpartition(".")
    if key in weights or f"{module}.0.down_proj.weight" not in weights:
        return weights.get(key, torch.empty(0)).bfloat16()
    # Under compressed-tensors, Llama 4 has a module for each expert instead of transposed stacks.
    projections = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    matrices = []
    while f"{(expert := f'{module}.{len(matrices)}')}.down_proj.weight" in weights:
        matrices.append(torch.cat([weights[f"{expert}.{name}.weight"] for name in projections]).T)
    return torch.stack(matrices).bfloat16()


def check_checkpoint(model_type, source, directory, reference=None):
    """Raises unless transformers loads `directory` with the values of the dense `reference`.

    `reference` defaults to the dequantized `directory`, and must itself approximate `source`.
    """
    if reference is None:
        reference = directory.with_name(f"{directory.name}-dense")
        convert("dequantize", directory, reference)
    dense_model = load_model(model_type, reference)
    expected_weights = dense_model.state_dict()
    for key, original in load_source_weights(model_type, source).items():
        error = compute_relative_error(expected_weights[key], original)
        assert error <= MAX_WEIGHT_ERROR, f"dequantized {key} has {error=}"
    expected_logits = compute_logits(dense_model)

    config = read_quantization_config(directory)
    branches = {"CPU": contextlib.nullcontext}
    if config["quant_method"] in ("fp8", "mxfp8"):  # Only these select modules by device.
        branches["GPU"] = mock_fp8_device
    for branch, select_branch in branches.items():
        with select_branch():
            model = load_model(model_type, directory)
            model.apply(disable_quantization)  # Of activations, which the dense model lacks.
            logits = compute_logits(model)  # compressed-tensors decompresses in this call.
        weights = model.state_dict()
        for key, expected in expected_weights.items():
            actual = get_dense_weight(weights, key, config.get("weight_block_size"))
            assert torch.equal(actual, expected.bfloat16()), f"{branch} branch: {key} differs"
        # A different rounding can route a few tokens to another expert.
        errors = (logits - expected_logits).norm(dim=-1) / expected_logits.norm(dim=-1)
        error = errors.quantile(0.75).item()
        assert error <= MAX_LOGIT_ERROR, f"{branch} branch: the logits have {error=}"
