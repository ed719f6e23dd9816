"""All entry points share one router."""

import copy
import inspect
import pickle
from contextlib import nullcontext
from dataclasses import fields

import pytest
import torch
from torch import nn

import fastlstm.torch
from fastlstm._core.config import Config
from fastlstm._core.native import NativeLayer
from fastlstm.torch._modules.options import OPTION_NAMES


@pytest.mark.parametrize("torch_class", OPTION_NAMES)
def test_keyword_only_arguments_match_config_options(torch_class):
    parameters = inspect.signature(getattr(fastlstm.torch, torch_class.__name__)).parameters
    keywords = {
        name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY
    }
    assert keywords == set(OPTION_NAMES[torch_class])
    assert keywords <= {field.name for field in fields(Config)}


@pytest.mark.parametrize("entry_point", ["enable", "accelerate", "quantize"])
def test_mismatched_dtypes_are_cast_only_under_autocast(entry_point):
    cell = nn.GRUCell(3, 5)
    x = torch.randn(2, 3).bfloat16()
    h = torch.randn(2, 5).bfloat16()
    if entry_point == "accelerate":
        fastlstm.torch.accelerate(cell)
    elif entry_point == "quantize":
        fastlstm.torch.quantize(cell, "int16")
    with fastlstm.torch.enable() if entry_point == "enable" else nullcontext():
        expected = cell(x.float(), h.float())
        with pytest.raises((RuntimeError, ValueError), match="dtype"):
            cell(x, h)
        with torch.autocast("cpu"):
            actual = cell(x, h)
    assert actual.dtype == (torch.bfloat16 if entry_point == "enable" else torch.float32)
    assert torch.equal(actual, expected.to(actual.dtype))


@pytest.mark.parametrize("entry_point", ["enable", "accelerate"])
def test_sparse_input_falls_back_to_aten(entry_point):
    cell = nn.RNNCell(3, 5)
    x = torch.randn(2, 3).to_sparse()
    expected = cell(x)
    if entry_point == "accelerate":
        fastlstm.torch.accelerate(cell)
    with fastlstm.torch.enable() if entry_point == "enable" else nullcontext():
        assert torch.equal(cell(x), expected)


def test_noncontiguous_parameter_is_bound_once(monkeypatch):
    gru = fastlstm.torch.GRU(3, 5)
    x = torch.randn(4, 3)
    expected = gru(x)[0]
    gru.weight_hh_l0.data = gru.weight_hh_l0.data.T.contiguous().T
    bound_layers = []
    original_bind = NativeLayer.bind

    def record_bind(layer, *arguments, **keywords):
        bound_layers.append(layer)
        return original_bind(layer, *arguments, **keywords)

    monkeypatch.setattr(NativeLayer, "bind", record_bind)
    assert torch.equal(gru(x)[0], expected)
    assert len(bound_layers) == 1


def test_zero_tensor_parameter_is_read_as_zeros():
    cell = fastlstm.torch.GRUCell(3, 5)
    x = torch.randn(2, 3)
    nn.init.zeros_(cell.bias_ih)
    expected = cell(x)
    cell.bias_ih = nn.Parameter(torch._efficientzerotensor(15))
    assert torch.equal(cell(x), expected)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("torch_class", [nn.LSTM, nn.GRUCell])
def test_restore_applies_requires_grad_set_after_quantize(torch_class, requires_grad):
    module = torch_class(3, 5).requires_grad_(not requires_grad)
    assert fastlstm.torch.quantize(module, "int8").requires_grad_(requires_grad) is module
    for instance in (pickle.loads(pickle.dumps(module)), module):
        parameters = fastlstm.torch.restore(instance).parameters()
        assert {parameter.requires_grad for parameter in parameters} == {requires_grad}


class AssignsDirectly:
    def store_direction(self, value):
        self.reverse = value


class AssignsWithSetattr:
    attribute_name = "reverse"

    def store_direction(self, value):
        setattr(self, self.attribute_name, value)


def make_subclass_instance(mixin, base_class, **members):
    subclass = type("Encoder", (mixin, base_class), members)
    return fastlstm.torch.accelerate(subclass(3, 5))


@pytest.mark.parametrize("base_class", [nn.GRU, fastlstm.torch.GRU])
@pytest.mark.parametrize("mixin", [AssignsDirectly, AssignsWithSetattr])
def test_ambiguous_assignment_raises_with_migration_hint(mixin, base_class):
    module = make_subclass_instance(mixin, base_class)
    message = f"reverse=True is ambiguous.*{mixin.__name__}.*`reverse = None`"
    with pytest.raises(AttributeError, match=message):
        module.store_direction(True)
    with pytest.raises(AttributeError, match=message):
        module.reverse = True
    assert module.reverse is False


@pytest.mark.parametrize("base_class", [nn.GRU, fastlstm.torch.GRU])
def test_class_attribute_makes_option_name_user_attribute(base_class):
    module = make_subclass_instance(AssignsDirectly, base_class, reverse=None)
    x = torch.randn(4, 3)
    expected = module(x)[0]
    module.store_direction(True)
    assert module.reverse is True
    assert torch.equal(module(x)[0], expected)


@pytest.mark.parametrize("base_class", [nn.GRU, fastlstm.torch.GRU])
def test_option_that_no_method_assigns_is_settable_on_subclass(base_class):
    module = make_subclass_instance(AssignsDirectly, base_class)
    expected = fastlstm.torch.GRU(3, 5, reset_after=False)
    expected.load_state_dict(copy.deepcopy(module.state_dict()))
    module.reset_after = False
    x = torch.randn(4, 3)
    assert torch.equal(module(x)[0], expected(x)[0])


def test_subclass_can_assign_option_name_of_another_cell():
    cell = make_subclass_instance(AssignsDirectly, nn.GRUCell)
    cell.store_direction(True)
    assert vars(cell)["reverse"] is True
