"""The SDK as pip installs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from google.protobuf import descriptor_pb2

from narrowcast.v1 import narrowcast_pb2

ROOT = Path(__file__).parents[3]


def test_generated_module_matches_schema(tmp_path):
    schema = "narrowcast/v1/narrowcast.proto"
    subprocess.run(["protoc", "-I", ROOT / "proto", "-o", tmp_path / "set", schema], check=True)
    (current,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in current.message_type:
        for field in [*message.field, *(f for entry in message.nested_type for f in entry.field)]:
            field.ClearField("json_name")  # Generated modules omit the default value.
    assert current.SerializeToString() == narrowcast_pb2.DESCRIPTOR.serialized_pb, (
        "the schema has changed; run: ./run exec protoc -I proto --python_out=client/python/src "
        f"--pyi_out=client/python/src {schema}"
    )


def test_pip_install_needs_no_protoc(tmp_path):
    source = shutil.copytree(ROOT / "client/python", tmp_path / "source")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True, env={"PATH": ""})
    assert (tmp_path / "site/narrowcast/py.typed").exists()
    schema = "narrowcast/v1/narrowcast.proto"
    assert (tmp_path / "site" / schema).read_bytes() == (ROOT / "proto" / schema).read_bytes()
    script = "import narrowcast as nc; print(nc.__file__, nc.connect().cast(2.5, 'i8'))"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == f"{tmp_path}/site/narrowcast/__init__.py 2\n"
