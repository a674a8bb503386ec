"""Stand-ins for what the engines import or construct, but do not use while they load weights."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from unittest.mock import MagicMock

import torch


class StubModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock(name=name)


class StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package_names):
        self.package_names = package_names

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in self.package_names:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return StubModule(spec.name)

    def exec_module(self, module):
        pass


def stub_packages(package_names):
    # These modules would use a stub if they found it, so they are imported first.
    for name in (
        *("compressed_tensors", "torch._dynamo", "transformers.modeling_utils"),
        *("transformers.processing_utils", "tvm_ffi", "xgrammar"),
    ):
        importlib.import_module(name)
    sys.meta_path.insert(0, StubFinder(package_names))


def stub_cuda_streams():
    for name in ("Event", "Stream"):
        setattr(torch.cuda, name, type(name, (), {"__init__": lambda *_, **__: None}))
