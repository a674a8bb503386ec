"""Runs `narrowcast-torch` in the test's process, which imports PyTorch only once."""

import json
import random

import pytest
from tiny_models import save_model

from narrowcast.calibration.__main__ import main


@pytest.fixture
def run_command(capsys):
    """Returns a function that runs a command with `--json`, and returns its result."""

    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        output, errors = capsys.readouterr()
        assert status == 0, errors
        return json.loads(output)

    return run


@pytest.fixture
def get_error(capsys):
    """Returns a function that runs a command that must fail, and returns its message."""

    def run(*arguments):
        assert main(list(map(str, arguments))) == 1
        return capsys.readouterr().err

    return run


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A text with few distinct bytes, so that a random model's inputs are correlated."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    words = random.Random(0).choices(["one", "two", "three", "four", "five\n"], k=4000)
    path.write_text(" ".join(words))
    return path
