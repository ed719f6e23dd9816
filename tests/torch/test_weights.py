"""Each call reads the current weights, however they were modified or computed."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fastlstm.torch
from fastlstm.torch import accelerate
from tests.support.torch_modules import (
    CELL_KINDS,
    assert_tensors_close,
    compute_loss,
    compute_results,
    create_module_pair,
    create_random_tensor,
    uses_engine,
)


def train_one_step(module, name):
    compute_loss(module(torch.ones(2, 5, dtype=torch.float64))).backward()
    torch.optim.Adam(module.parameters(), 0.1, fused=True).step()


def make_data_setter(convert):
    return lambda module, name: setattr(
        getattr(module, name), "data", convert(getattr(module, name).data)
    )


MUTATIONS = {
    "through data": lambda module, name: getattr(module, name).data.mul_(2),
    "through numpy": lambda module, name: getattr(module, name).detach().numpy().fill(0.1),
    "one element": lambda module, name: getattr(module, name).data[-1, -1].add_(1),
    "new data": make_data_setter(lambda w: w.flip(0)),
    "new strides at the same address": make_data_setter(lambda w: w.view(w.shape[::-1]).T),
    "new parameter": lambda module, name: setattr(
        module, name, nn.Parameter(-getattr(module, name))
    ),
    "shared memory": lambda module, name: getattr(module.share_memory(), name).data.mul_(2),
    "assigned checkpoint": lambda module, name: module.load_state_dict(
        {key: 2 * value for key, value in module.state_dict().items()}, assign=True
    ),
    "optimiser": train_one_step,
}


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.parametrize(("kind", "batch_size"), [("LSTM", 3), ("LSTM", 90), ("GRUCell", 1)])
def test_mutated_weight_is_used_by_next_call(mutation, kind, batch_size):
    fastlstm_module, pytorch_module = create_module_pair(kind, 5, 7)
    x = create_random_tensor(batch_size, 5)
    initial_results = compute_results(fastlstm_module, x)
    for module in (fastlstm_module, pytorch_module):
        MUTATIONS[mutation](module, "weight_ih" if kind in CELL_KINDS else "weight_ih_l0")
    updated_results = compute_results(fastlstm_module, x)
    assert_tensors_close(updated_results, compute_results(pytorch_module, x), 1e-9)
    assert not torch.equal(updated_results[0], initial_results[0])


def drop_weights(module, name):
    """As in AWD-LSTM, a plain tensor replaces the parameter before each call."""
    module.raw = module._parameters.pop(name)
    module.register_forward_pre_hook(
        lambda module, _: setattr(module, name, nn.functional.dropout(module.raw, 0.5))
    )


WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "old weight_norm": nn.utils.weight_norm,
    "orthogonal": parametrizations.orthogonal,
    "pruning": lambda module, name: prune.l1_unstructured(module, name, 0.5),
    "weight dropout": drop_weights,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", ["LSTM", "GRUCell"])
@pytest.mark.parametrize("is_accelerated_after_wrapping", [False, True])
def test_computed_weights_train_as_in_torch_nn(wrapper, kind, is_accelerated_after_wrapping):
    fastlstm_module, pytorch_module = create_module_pair(kind, 3, 4)
    fastlstm_module = (
        copy.deepcopy(pytorch_module) if is_accelerated_after_wrapping else fastlstm_module
    )
    x = create_random_tensor(5, 3)
    for module in (fastlstm_module, pytorch_module):
        torch.manual_seed(1)
        WRAPPERS[wrapper](module, "weight_hh" if kind in CELL_KINDS else "weight_hh_l0")
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        if module is fastlstm_module:
            accelerate(module)
        for _ in range(3):
            optimizer.zero_grad()
            compute_loss(module(x)).backward()
            optimizer.step()
    assert uses_engine(fastlstm_module)
    assert_tensors_close(fastlstm_module.state_dict(), pytorch_module.state_dict())


def test_parametrization_can_be_removed_after_accelerate():
    lstm = accelerate(parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0"))
    x = torch.randn(5, 3)
    expected = lstm(x)
    parametrize.remove_parametrizations(lstm, "weight_hh_l0")
    assert type(lstm) is fastlstm.torch.LSTM
    assert_tensors_close(lstm(x), expected, 0)
