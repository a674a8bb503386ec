"""SGLang's loader with `torch.cuda` mocked and its GPU packages stubbed.

Config parsing, model construction and loading are real. The processing after it needs a GPU.
"""

import importlib
import os
import pkgutil
import sys
import types
from concurrent import futures
from unittest import mock

import torch
from stubs import stub_cuda_streams, stub_packages

STUBBED_PACKAGES = {
    *("IPython", "cuda", "cutlass", "deep_gemm", "flashinfer", "gguf", "pynvml", "sgl_fa3"),
    *("sgl_kernel", "soundfile", "tilelang", "torchvision"),
}
# SGLang otherwise imports each of its hundreds of models.
MODEL_MODULES = {
    *("deepseek_v2", "gemma3_causal", "gemma3_mm", "gpt_oss", "llama", "llama4", "mistral"),
    *("mixtral", "mixtral_quant", "mllama4", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl_moe"),
}


class CpuAllocationMode(torch.overrides.TorchFunctionMode):
    """Creates on the CPU each tensor that is requested on a GPU."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "cuda" in str(kwargs.get("device")) or isinstance(kwargs.get("device"), int):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def mock_device(capability):
    os.environ.update(
        SGLANG_ENABLE_JIT_DEEPGEMM="0",
        TORCHDYNAMO_DISABLE="1",
    )
    stub_packages(STUBBED_PACKAGES)
    major, minor = divmod(capability, 10)
    memory_bytes = 80 << 30
    torch.version.cuda = "13.0"
    for name, value in {
        "current_device": 0,
        "device_count": 1,
        "empty_cache": None,
        "get_device_capability": (major, minor),
        "get_device_name": "mock",
        "get_device_properties": types.SimpleNamespace(
            major=major,
            minor=minor,
            total_memory=memory_bytes,
            multi_processor_count=132,
            name="mock",
            is_integrated=False,
        ),
        "is_available": True,
        "is_current_stream_capturing": False,
        "is_initialized": True,
        "max_memory_allocated": 0,
        "mem_get_info": (memory_bytes, memory_bytes),
        "set_device": None,
        "synchronize": None,
    }.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    stub_cuda_streams()
    CpuAllocationMode().__enter__()

    from sglang.srt import models

    all_modules = {module.name for module in pkgutil.iter_modules(models.__path__)}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(all_modules - MODEL_MODULES)
    for name in ["model_loader.loader", *(f"models.{module}" for module in sorted(MODEL_MODULES))]:
        importlib.import_module(f"sglang.srt.{name}")
    # Tuning this kernel, which Llama's constructor does, needs the real CUTLASS package.
    dual_gemm = importlib.import_module("sglang.kernels.ops.gemm.cutedsl_dual_gemm")
    dual_gemm.can_use_dual_gemm = lambda *_, **__: False
    # A CUDA kernel derives one scale for latent attention's own copy of kv_b_proj.
    weight_loader = sys.modules["sglang.srt.models.deepseek_common.deepseek_weight_loader"]
    for name in ("block_quant_to_tensor_quant", "channel_quant_to_tensor_quant"):
        setattr(weight_loader, name, lambda codes, scales, *_: (codes, scales.max()))


def initialize_process(directory, rendezvous_url):
    from sglang.srt import runtime_context
    from sglang.srt.distributed import parallel_state
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(
        model_path=directory,
        skip_tokenizer_init=True,
        attention_backend="triton",
        device="cuda",
        enable_multimodal=True,
    )
    ranks = runtime_context.SpawnRanks(world_rank=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    parallel_state.init_distributed_environment(1, 0, rendezvous_url, 0, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")


def run_inline(_executor, function, *arguments, **keywords):
    future = futures.Future()
    future.set_result(function(*arguments, **keywords))
    return future


class Loader:
    # Mixtral's class depends on the quantization, so references use that of the first checkpoint.
    architecture = None

    def __init__(self, directory):
        from sglang.srt import runtime_context
        from sglang.srt.configs.device_config import DeviceConfig
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.model_loader import loader

        self.config = ModelConfig(directory, dtype="bfloat16", enable_multimodal=True)
        if Loader.architecture:
            self.config.hf_config.architectures = [Loader.architecture]
        load_config = LoadConfig()
        self.loader = loader.get_model_loader(load_config, self.config)
        shared_experts = loader.resolve_model_shared_experts(self.config, load_config)
        with runtime_context.get_model().override(shared_experts=shared_experts):
            self.model = self.loader.construct_model(
                model_config=self.config, device_config=DeviceConfig("cpu")
            )
        Loader.architecture = type(self.model).__name__

    def read_tensors(self):
        return self.loader._get_all_weights(self.config, self.model)

    def load_tensors(self, tensors):
        # The check tracks the reads of this thread only.
        with mock.patch.object(futures.ThreadPoolExecutor, "submit", run_inline):
            self.loader.load_weights_only(self.model, tensors, torch.device("cpu"))

    def finish_loading(self):
        """Does nothing, since SGLang repacks its weights with CUDA kernels."""
