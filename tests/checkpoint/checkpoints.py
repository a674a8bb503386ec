"""Writes and reads checkpoints independently of narrowcast, and runs the program on them."""

import json
import struct
import subprocess

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
DTYPES = {"BF16": BF16, "F8_E4M3": E4M3, "F8_E8M0": E8M0, "F8_E5M2": ml_dtypes.float8_e5m2}
DTYPES |= {"F64": "f8", "F32": "f4", "F16": "f2", "I64": "i8", "I32": "i4", "I8": "i1", "U8": "u1"}
DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
INDEX_NAME = "model.safetensors.index.json"


def save_file(path, tensors, metadata=None, padding=0):
    header, chunks, end = {"__metadata__": metadata} if metadata else {}, [], 0
    for name, array in tensors.items():
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[array.dtype], "shape": array.shape}
        header[name]["data_offsets"] = offsets
        chunks.append(array.tobytes())
    text = json.dumps(header).encode() + b" " * padding
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(chunks))
    return path


def read_header(path):
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(length)), 8 + length


def load_tensors(path):
    if path.is_dir():
        return {
            k: v for shard in path.glob("*.safetensors") for k, v in load_tensors(shard).items()
        }
    entries, start = read_header(path)
    entries.pop("__metadata__", None)
    data = path.read_bytes()[start:]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]]).reshape(
            entry["shape"]
        )
        for name, entry in entries.items()
    }


def save_directory(path, tensors, config=None, shards=1):
    """Assigns tensors to shards round-robin, so that each layer spans several shards."""
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    if shards == 1:
        save_file(path / "model.safetensors", tensors)
        return path
    weight_map = {}
    for i in range(shards):
        name = f"model-{i + 1:05}-of-{shards:05}.safetensors"
        shard_tensors = dict(list(tensors.items())[i::shards])
        save_file(path / name, shard_tensors)
        weight_map |= dict.fromkeys(shard_tensors, name)
    (path / INDEX_NAME).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return path


def make_normal(*shape, seed=0, dtype=BF16):
    return (np.random.default_rng(seed).standard_normal(shape, "f4") * 0.02).astype(dtype)


def make_matrices(shapes):
    return {
        f"{k}.weight": make_normal(*shape, seed=i) for i, (k, shape) in enumerate(shapes.items())
    }


def make_llama(hidden=128, intermediate=256, kv_size=128, layers=2):
    shapes = {
        "model.embed_tokens": (160, hidden),
        "lm_head": (160, hidden),
        "model.norm": (hidden,),
    }
    layer = {"self_attn.q_proj": (hidden, hidden), "self_attn.o_proj": (hidden, hidden)}
    layer |= {"self_attn.k_proj": (kv_size, hidden), "self_attn.v_proj": (kv_size, hidden)}
    layer |= {"mlp.gate_proj": (intermediate, hidden), "mlp.up_proj": (intermediate, hidden)}
    layer |= {"mlp.down_proj": (hidden, intermediate), "input_layernorm": (hidden,)}
    shapes |= {f"model.layers.{i}.{k}": v for i in range(layers) for k, v in layer.items()}
    return make_matrices(shapes)


def make_moe(expert_count=2, layers=2):
    """Returns a Llama whose MLPs are routed experts, stored as separate tensors."""
    tensors = {k: v for k, v in make_llama(layers=layers).items() if ".mlp." not in k}
    expert = {"gate_proj": (384, 128), "up_proj": (384, 128), "down_proj": (128, 384)}
    return tensors | make_matrices(
        {
            f"model.layers.{layer}.mlp.experts.{index}.{name}": shape
            for layer in range(layers)
            for index in range(expert_count)
            for name, shape in expert.items()
        }
    )


def stack_experts(tensors, transposed=False):
    """Replaces the separate experts of `make_moe` with gate_up_proj and down_proj stacks."""
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for module in {name.split(".experts.")[0] + ".experts" for name in tensors.keys() - stacked}:
        expert_count = sum(name.startswith(module) for name in tensors) // 3
        for leaf, parts in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
            stack = np.stack(
                [
                    np.concatenate([tensors[f"{module}.{i}.{part}_proj.weight"] for part in parts])
                    for i in range(expert_count)
                ]
            )
            stacked[f"{module}.{leaf}"] = stack.transpose(0, 2, 1) if transposed else stack
    return dict(sorted(stacked.items()))


def is_identical(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def assert_identical(actual, expected):
    assert sorted(actual) == sorted(expected)
    assert [name for name in actual if not is_identical(actual[name], expected[name])] == []


def read_files(path):
    return {
        str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()
    }


def run_narrowcast(*arguments, **options):
    command = ["narrowcast", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def get_report(*arguments):
    result = run_narrowcast(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def get_error(*arguments, status=1, **options):
    result = run_narrowcast(*arguments, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr


def get_names(rows):
    return {row["name"] for row in rows}


def get_formats(rows):
    return {row["name"]: row["format"] for row in rows}


def quantize_model(tmp_path, tensors, format, *flags, config=None):
    """Writes `tensors` to tmp_path/in, quantizes them to tmp_path/out, and returns the report."""
    source = save_directory(tmp_path / "in", tensors, config)
    return get_report("quantize", source, tmp_path / "out", "--format", format, *flags)


def read_dequantized(path):
    output = path.with_name(f"{path.name}-dense")
    get_report("dequantize", path, output, "--force")
    return load_tensors(output)


def read_config(directory):
    return json.loads((directory / "config.json").read_text())
