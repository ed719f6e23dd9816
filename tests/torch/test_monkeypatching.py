"""The classes of fastlstm.torch can replace those of torch.nn by monkeypatching."""

import pickle

import pytest
from torch import nn

import fastlstm.torch
from fastlstm import interop
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    create_module_pair,
    create_random_tensor,
    uses_engine,
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
@pytest.mark.parametrize("packages", [[nn], [nn, nn.modules, nn.modules.rnn]])
def test_modules_work_with_patched_torch_nn(monkeypatch, packages, kind):
    original_module = create_module_pair(kind, 3, 5)[1]
    x = create_random_tensor(4, 3)
    expected = original_module(x)
    pickled = pickle.dumps(original_module)
    layer = interop.from_torch(original_module)
    for package in packages:
        for name in LAYER_KINDS + CELL_KINDS:
            monkeypatch.setattr(package, name, getattr(fastlstm.torch, name))

    assert interop.from_torch(original_module).params == layer.params
    for module in (create_module_pair(kind, 3, 5)[1], original_module, pickle.loads(pickled)):
        module = pickle.loads(pickle.dumps(fastlstm.torch.accelerate(module)))
        assert_tensors_close(module(x), expected)
        assert interop.from_torch(module).params == layer.params
        assert uses_engine(module)
