"""Fixtures of the loader tests."""

import functools

import offline  # noqa: F401
import pytest
import torch
from small_models import save_model

torch.set_num_threads(1)  # The models are too small to gain from more threads.


@pytest.fixture(scope="session")
def get_source(tmp_path_factory):
    """Returns a function that saves the small dense model of a type once, and returns its path."""
    return functools.cache(lambda name: save_model(name, tmp_path_factory.mktemp(name), {}))
