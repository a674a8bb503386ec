"""Loads checkpoints with the real loader of vLLM or SGLang, on a CPU with a mock GPU.

Run it with the Python of .env/vllm or .env/sglang. It exits with 0 only if each checkpoint loads
whole, with the values that `narrowcast dequantize` gives. No CUDA code runs.
"""

import argparse
import importlib.util
import multiprocessing
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import offline  # noqa: F401
import torch
from conversions import MAX_WEIGHT_ERROR, compute_relative_error, convert
from torch.utils._python_dispatch import TorchDispatchMode

ENGINE_NAME = "vllm" if importlib.util.find_spec("vllm") else "sglang"
# The parameters of the key-value cache and of the activations, which a checkpoint need not store.
OPTIONAL_PARAMETERS = (
    *(f".{name}_{kind}" for name in ("q", "k", "v", "prob") for kind in ("scale", "zero_point")),
    "_input_global_scale",
)
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class ReadTracker(TorchDispatchMode):
    """Records the storage address of each tensor whose values are read."""

    def __init__(self):
        super().__init__()
        self.addresses = set()

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if not function.is_view:
            for argument in args:
                for value in argument if isinstance(argument, list | tuple) else [argument]:
                    if isinstance(value, torch.Tensor):
                        self.addresses.add(value.untyped_storage().data_ptr())
        return function(*args, **(kwargs or {}))


def import_engine(capability):
    """Returns the module of the installed engine. `capability` is such as 90, for 9.0."""
    engine = importlib.import_module(f"{ENGINE_NAME}_loader")
    engine.mock_device(capability)
    return engine


def get_bytes(parameter):
    return parameter.data.reshape(-1).view(torch.uint8)


def load_model(engine, directory, fill_byte=0):
    """Returns a loader whose parameters started as `fill_byte`, and the tensors it did not read."""
    loader = engine.Loader(str(directory))
    for name, parameter in loader.model.named_parameters():
        if not name.endswith(OPTIONAL_PARAMETERS):
            get_bytes(parameter).fill_(fill_byte)
    tensors = {name: tensor.clone() for name, tensor in loader.read_tensors()}
    with ReadTracker() as tracker:
        loader.load_tensors(iter(tensors.items()))
    return loader, [
        name
        for name, tensor in tensors.items()
        if tensor.untyped_storage().data_ptr() not in tracker.addresses
    ]


def load_parameters(engine, directory, fill_byte=0):
    return dict(load_model(engine, directory, fill_byte)[0].model.named_parameters())


def decode_weight(parameters, name):
    """Returns in f32 what the engine's dense model calls `name`, from the loaded `parameters`."""
    codes = parameters.get(f"{name}_packed", parameters.get(name))
    if codes is None:
        return torch.empty(0)
    scales = parameters.get(f"{name}_scale_inv", parameters.get(f"{name}_scale"))
    if scales is None:
        return codes.float()
    values = codes.float()
    if codes.dtype == torch.uint8:
        values = E2M1_VALUES[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if (divisors := parameters.get(f"{name}_global_scale")) is not None:
        # An engine keeps one global scale: a fused layer's largest, or an expert's first.
        scales /= divisors.max() if values.ndim == 2 else divisors.view(len(values), -1, 1)[:, :1]
    for axis in (-2, -1):
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values * scales


def stores_up_rows_first(model, name):
    """SGLang's W4A4 experts hold the up projection before the gate, unlike its dense ones."""
    module_name, _, leaf = name.rpartition(".")
    if leaf != "w13_weight":
        return False
    scheme = getattr(model.get_submodule(module_name), "scheme", None)
    return getattr(scheme, "load_up_proj_weight_first", False)


def find_errors(engine, directory, reference, source):
    with tempfile.TemporaryDirectory() as rendezvous_directory:
        engine.initialize_process(str(directory), f"file://{rendezvous_directory}/store")
        loader, unread_names = load_model(engine, directory)
        yield from (f"unread: {name}" for name in unread_names)
        parameters = dict(loader.model.named_parameters())
        # A byte that differs between loads with different initial contents was never written.
        for name, parameter in load_parameters(engine, directory, 0xFF).items():
            is_written = torch.equal(get_bytes(parameter), get_bytes(parameters[name]))
            if not is_written and not name.endswith(OPTIONAL_PARAMETERS):
                yield f"unwritten: {name}"
        originals = load_parameters(engine, source) if source else {}
        for name, expected in load_parameters(engine, reference).items():
            actual = decode_weight(parameters, name)
            if stores_up_rows_first(loader.model, name):
                actual = actual.roll(actual.shape[1] // 2, 1)
            if not torch.equal(actual.to(expected.dtype), expected):
                yield f"different: {name}"
            if compute_relative_error(expected, originals.get(name, expected)) > MAX_WEIGHT_ERROR:
                yield f"unlike the source: {name}"
        loader.finish_loading()


_engine = None  # A module cannot be pickled, so the child process inherits it.


def list_errors(*paths):
    errors = []
    try:
        with torch.no_grad():
            errors.extend(find_errors(_engine, *paths))
    except Exception as error:
        traceback.print_exc()
        errors.append(f"raised: {type(error).__name__}: {error}")
    return errors


def check_checkpoint(engine, directory, reference, source=None):
    """Returns the errors of loading `directory`, each with its kind before a colon.

    `reference` is the dequantized `directory`, and `source` the dense model that was quantized.
    An engine has global state, so the check runs in a forked process.
    """
    global _engine
    _engine = engine
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(list_errors, directory, reference, source).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+", type=Path, help="model directories")
    parser.add_argument("--capability", type=int, default=90, help="of the mock GPU, times 10")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    engine = import_engine(arguments.capability)
    error_count = 0
    for directory in arguments.checkpoints:
        with tempfile.TemporaryDirectory() as temporary_directory:
            reference = Path(temporary_directory, "dense")
            convert("dequantize", directory, reference)
            errors = check_checkpoint(engine, directory, reference)
        print(f"{directory}: {'FAILED' if errors else 'OK'}", *errors, sep="\n  ", flush=True)
        error_count += len(errors)
    return int(error_count > 0)


if __name__ == "__main__":
    sys.exit(main())
