"""vLLM's loader under a mock CUDA platform.

Config parsing, model construction, kernel selection, loading and the processing after it are real.
The device, CUTLASS's support probes and Marlin's repacking are mocked.
"""

import contextlib
import importlib
import sys
import types

import torch
from stubs import stub_cuda_streams, stub_packages

CUDA_EXTENSIONS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)


def repack_marlin(b_q_weight, size_k, size_n, num_bits, **_):
    """Returns a tensor of Marlin's output shape, without its permutation."""
    assert b_q_weight.shape == (size_k * num_bits // 32, size_n), f"{size_k=}, {size_n=}"
    return b_q_weight.reshape(size_k // 16, -1)


def mock_device(capability):
    for name in CUDA_EXTENSIONS:
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    stub_packages({"torchvision"})
    stub_cuda_streams()
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor  # W4A4 experts call it on their scales.
    operators = torch.ops._C
    for name, min_capability in {
        "cutlass_scaled_mm_supports_fp8": 89,
        "cutlass_scaled_mm_supports_block_fp8": 90,
        "cutlass_group_gemm_supported": 90,
        "cutlass_scaled_mm_supports_fp4": 100,
        "mxfp4_experts_quant_supported": 100,
    }.items():
        setattr(operators, name, min_capability.__le__)
    for name in ("silu_and_mul", "gelu_tanh_and_mul"):
        setattr(operators, name, None)  # Looked up at construction, and never called.
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class MockPlatform(NonNvmlCudaPlatform):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"

    for name, value in {
        "get_device_capability": DeviceCapability(*divmod(capability, 10)),
        "get_device_name": "mock",
        "get_device_total_memory": 80 << 30,
        "num_compute_units": 132,
        "is_pin_memory_available": False,
    }.items():
        setattr(MockPlatform, name, classmethod(lambda *_, value=value, **__: value))
    vllm.platforms._current_platform = MockPlatform()
    import vllm._custom_ops
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.model_executor.models import registry

    vllm._custom_ops.gptq_marlin_repack = repack_marlin
    # Latent attention decodes kv_b_proj by running its kernel on an identity matrix.
    mla_attention.get_and_maybe_dequant_weights = lambda layer, out_dtype: torch.zeros(
        layer.output_size, layer.input_size, dtype=out_dtype
    )
    registry._run_in_subprocess = lambda function: function()  # A subprocess would lack the mocks.
    # Importing these before the fork saves seconds in each check.
    for name in ("model_loader", "models.qwen3_moe", "layers.quantization.modelopt"):
        importlib.import_module(f"vllm.model_executor.{name}")


def create_config(directory):
    from vllm import config

    model_config = config.ModelConfig(
        model=directory, skip_tokenizer_init=True, enforce_eager=True, dtype="bfloat16"
    )
    # The default kernel for gpt-oss's convention repacks its weights on a GPU.
    is_gpt_oss_mxfp4 = "mxfp4" in (model_config.quantization or "")
    return config.VllmConfig(
        model_config=model_config,
        kernel_config=config.KernelConfig(moe_backend="marlin" if is_gpt_oss_mxfp4 else "auto"),
        load_config=config.LoadConfig(use_tqdm_on_load=False),
        device_config=config.DeviceConfig("cpu"),
        compilation_config=config.CompilationConfig(custom_ops=["none"]),
    )


def initialize_process(directory, rendezvous_url):
    from vllm import config, distributed

    with config.set_current_vllm_config(create_config(directory)):
        distributed.init_distributed_environment(1, 0, rendezvous_url, 0, "gloo")
        distributed.initialize_model_parallel(1, 1)


class Loader:
    def __init__(self, directory):
        from vllm.model_executor.model_loader import get_model_loader

        self.config = create_config(directory)
        self.loader = get_model_loader(self.config.load_config)
        with self.select_config():
            self.model = self.loader.create_model(self.config, self.config.model_config)

    @contextlib.contextmanager
    def select_config(self):
        from vllm.config import set_current_vllm_config
        from vllm.utils.torch_utils import set_default_torch_dtype

        with set_current_vllm_config(self.config), set_default_torch_dtype(torch.bfloat16):
            yield

    def read_tensors(self):
        return self.loader.get_all_weights(self.config.model_config, self.model)

    def load_tensors(self, tensors):
        self.loader.get_all_weights = lambda *_: tensors
        with self.select_config():
            self.loader.load_weights(self.model, self.config.model_config)

    def finish_loading(self):
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        with self.select_config():
            process_weights_after_loading(self.model, self.config.model_config, torch.device("cpu"))
