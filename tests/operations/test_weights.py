"""The life cycle of `serve --weights`: prefixes, preloading, changed files and reloads."""

import os
import signal
import subprocess

import grpc
import numpy as np
import pytest
from checkpoint.checkpoints import save_file

import narrowcast as nc

ACTIVATIONS = np.random.default_rng(0).standard_normal((2, 64)).astype(np.float32)
CHANGED_METRIC = "narrowcast_changed_checkpoints"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """The bytes of two NVFP4 checkpoints with the same names, each with 2 experts and a bias."""
    contents = []
    for seed in range(2):
        directory, random = tmp_path_factory.mktemp("checkpoint"), np.random.default_rng(seed)
        tensors = {
            f"mlp.experts.{index}.up_proj.{name}": random.standard_normal(shape).astype(np.float32)
            for index in range(2)
            for name, shape in [("weight", (64, 64)), ("bias", 64)]
        }
        paths = directory / "dense.safetensors", directory / "nvfp4.safetensors"
        save_file(paths[0], tensors)
        command = ["narrowcast", "quantize", *paths, "--format=nvfp4", "--device=cpu"]
        subprocess.run(command, check=True, capture_output=True)
        contents.append(paths[1].read_bytes())
    return contents


@pytest.fixture
def path(checkpoints, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(checkpoints[0])
    return tmp_path / "model.safetensors"


def replace_file(path, content):
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


def get_expert(client, index=0, prefix=""):
    return client.bank(f"{prefix}mlp.experts.{index}.up_proj.weight")


def test_prefixes_separate_checkpoints_and_existing_path_wins(
    start_server, run_narrowcast, checkpoints, path, tmp_path
):
    other_path = tmp_path / "step=2.safetensors"
    other_path.write_bytes(checkpoints[1])
    server = start_server("--weights", f"a/={path}", "--weights", other_path)
    with nc.connect(server.address) as client:
        assert [(c.prefix, c.tensor_count) for c in client.info.checkpoints] == [("a/", 6), ("", 6)]
        assert get_expert(client, prefix="a/").id != get_expert(client).id
    result = run_narrowcast("serve", "--weights", path, "--weights", other_path)
    assert result.returncode != 0 and "give each a prefix" in result.stderr


def test_mlp_uses_served_stack_and_biases(start_server, path):
    with nc.connect(start_server("--weights", path).address) as client:
        stack, biases = (client.bank(f"mlp.experts.up_proj.{name}") for name in ("weight", "bias"))
        experts = np.int32([[1], [1]])
        actual = client.mlp(ACTIVATIONS, up=stack, down=stack, up_bias=biases, experts=experts)
        matrix, bias = get_expert(client, 1), client.bank("mlp.experts.1.up_proj.bias")
        assert np.array_equal(actual, client.mlp(ACTIVATIONS, up=matrix, down=matrix, up_bias=bias))
        assert not np.array_equal(actual, client.mlp(ACTIVATIONS, up=matrix, down=matrix))
        assert len(client.named_banks()) == 3


def test_preload_loads_stacks_or_fails(start_server_with_metrics, run_narrowcast, path, wait_until):
    server = start_server_with_metrics("--weights", path, "--preload")
    wait_until(lambda: server.get_metrics()["narrowcast_serving"] == 1)
    assert server.get_metrics()["narrowcast_banks"] == 2
    assert run_narrowcast("health", "--health", server.health_address).stdout == "SERVING\n"
    flags = "serve", "--listen=127.0.0.1:0", "--preload"
    result = run_narrowcast(*flags, "--weights", path, "--bank-memory=4KiB")
    assert result.returncode == 1 and "raise --bank-memory" in result.stderr
    assert "--preload needs --weights" in run_narrowcast(*flags).stderr


def test_sighup_reloads_and_keeps_previous_weights_on_failure(
    start_server_with_metrics, run_narrowcast, checkpoints, path, wait_until
):
    server = start_server_with_metrics("--weights", path, "--refresh-time=20ms")

    def reload_weights(result):
        server.process.send_signal(signal.SIGHUP)
        series = f'narrowcast_weights_reloads_total{{result="{result}"}}'
        wait_until(lambda: server.get_metrics()[series] == 1)
        assert server.get_metrics()["narrowcast_weights_reload_failed"] == (result == "failed")

    def check_health(*flags):
        return run_narrowcast("health", "--health", server.health_address, *flags)

    with nc.connect(server.address) as client:
        old_bank = get_expert(client)
        old_output = client.linear(ACTIVATIONS, old_bank)
        replace_file(path, b"not a checkpoint")
        wait_until(lambda: check_health("--service=weights").returncode == 1)
        assert server.get_metrics()[CHANGED_METRIC] == 1
        readiness = check_health()
        assert readiness.returncode == 0 and "has changed" in readiness.stderr
        reload_weights("failed")
        assert get_expert(client).id == old_bank.id

        replace_file(path, checkpoints[1])
        reload_weights("ok")
        assert server.get_metrics()[CHANGED_METRIC] == 0
        wait_until(lambda: check_health("--service=weights").returncode == 0)
        assert not np.array_equal(client.linear(ACTIVATIONS, get_expert(client)), old_output)
        assert np.array_equal(client.linear(ACTIVATIONS, old_bank), old_output)
        client.drop(old_bank)
        with pytest.raises(nc.Error, match="get the bank again") as caught:
            client.linear(ACTIVATIONS, old_bank)
        assert caught.value.code == grpc.StatusCode.FAILED_PRECONDITION
    server.process.terminate()
    assert server.process.wait(30) == 0


def test_hard_link_is_no_change_but_overwrite_with_same_mtime_is(start_server, checkpoints, path):
    with nc.connect(start_server("--weights", path).address) as client:
        os.link(path, path.with_suffix(".link"))
        get_expert(client, 0)
        path.with_suffix(".link").unlink()
        get_expert(client, 1)
        before = path.stat()
        path.write_bytes(checkpoints[1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(nc.Error, match="SIGHUP") as caught:
            client.bank("mlp.experts.up_proj.weight")
        assert caught.value.code == grpc.StatusCode.DATA_LOSS
