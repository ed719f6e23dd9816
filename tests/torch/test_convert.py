"""`accelerate` converts modules in place and warns about skipped ones. `restore` reverts it."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastlstm.torch
from fastlstm.torch import accelerate
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    assert_tensors_equal,
    compute_results,
    create_random_tensor,
    uses_engine,
)


class CustomGRU(nn.GRU):
    config = "user value"

    def extra_repr(self):
        return "custom"


class DoublingLSTM(nn.LSTM):
    def forward(self, x):
        return 2 * super().forward(x)[0]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("convert", ["accelerate", "quantize"])
def test_conversion_warns_about_skipped_modules(convert):
    function = getattr(fastlstm.torch, convert)
    hint = r"enable\(\)" if convert == "accelerate" else "Quantize a model"
    with pytest.warns(UserWarning, match=f"found no recurrent module.*{hint}") as caught:
        function(nn.Linear(2, 2), "int16")
    assert caught[0].filename == __file__
    model = nn.ModuleList([nn.GRU(2, 2), DoublingLSTM(2, 2)])
    with pytest.warns(UserWarning, match=rf"skipped 1 \(DoublingLSTM\).*{hint}"):
        function(model, "int16")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        function(model[:1], "int16")


@pytest.mark.parametrize(
    "module_class", [*(getattr(nn, name) for name in LAYER_KINDS + CELL_KINDS), CustomGRU]
)
def test_restore_reverts_class_attributes_and_results(module_class):
    module = module_class(3, 5).double()
    x = create_random_tensor(4, 3)
    expected = module(x)
    attributes = set(vars(module))
    weights = list(module.parameters())
    assert uses_engine(fastlstm.torch.accelerate(module, "int16"))
    assert fastlstm.torch.restore(module) is module
    assert (type(module), set(vars(module))) == (module_class, attributes)
    assert all(
        actual is expected for actual, expected in zip(module.parameters(), weights, strict=True)
    )
    assert b"fastlstm" not in pickle.dumps(module)
    assert_tensors_equal(module(x), expected)


def test_restore_keeps_parametrizations():
    gru = parametrizations.weight_norm(nn.GRU(3, 5).double(), "weight_hh_l0")
    x = create_random_tensor(4, 3)
    expected = gru(x)
    fastlstm.torch.restore(fastlstm.torch.accelerate(gru))
    assert not uses_engine(gru)
    assert_tensors_equal(gru(x), expected)


def test_restore_skips_modules_with_cell_options():
    lstm = fastlstm.torch.LSTM(3, 5, layer_norm=True).double()
    with pytest.warns(UserWarning, match="restore left LSTM"):
        fastlstm.torch.restore(lstm)
    assert uses_engine(lstm)


def test_accelerate_keeps_modules_parameters_modes_and_hooks():
    model = (
        nn.ModuleDict({kind: getattr(nn, kind)(4, 4) for kind in LAYER_KINDS + CELL_KINDS})
        .double()
        .eval()
    )
    model["GRU"].weight_ih_l0 = model["GRU"].weight_hh_l0
    model["nested"] = nn.Sequential(nn.ModuleList([model["LSTM"]]))
    original = copy.deepcopy(model)
    parameters = list(model.parameters())
    hook_calls = []
    model["RNN"].register_forward_hook(lambda *_: hook_calls.append(1))

    assert accelerate(accelerate(model)) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model["nested"][0][0] is model["LSTM"]
    x = create_random_tensor(5, 4)
    for kind in LAYER_KINDS + CELL_KINDS:
        assert type(model[kind]) is getattr(fastlstm.torch, kind)
        assert not model[kind].training
        assert_tensors_close(compute_results(model[kind], x), compute_results(original[kind], x))
    assert hook_calls == [1]


def test_accelerate_skips_module_that_overrides_forward():
    patched = nn.GRU(3, 4)
    patched.forward = lambda x: x
    accelerate(nn.Sequential(doubling := DoublingLSTM(3, 4), patched))
    assert (type(doubling), type(patched)) == (DoublingLSTM, nn.GRU)


def test_accelerate_skips_layer_that_overrides_permute_hidden():
    class HalvingGRU(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return hx / 2

    assert type(accelerate(HalvingGRU(3, 4))) is HalvingGRU


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantize_dynamic_warns_that_module_stays_in_float():
    with pytest.warns(UserWarning, match="leaves fastlstm's GRU in float"):
        torch.ao.quantization.quantize_dynamic(accelerate(nn.Sequential(nn.GRU(3, 4))))


def test_accelerated_subclass_keeps_its_type_and_members():
    original = CustomGRU(3, 4).double()
    x = create_random_tensor(5, 3)
    accelerated = accelerate(copy.deepcopy(original))
    for module in (
        accelerated,
        copy.deepcopy(accelerated),
        pickle.loads(pickle.dumps(accelerated)),
    ):
        assert isinstance(module, CustomGRU)
        assert (module.config, repr(module)) == ("user value", "CustomGRU(custom)")
        assert uses_engine(module)
        assert_tensors_close(compute_results(module, x), compute_results(original, x))


def test_accelerate_rejects_non_module():
    with pytest.raises(TypeError, match="model is a OrderedDict"):
        accelerate(nn.LSTM(3, 4).state_dict())


def test_zoneout_is_assignable_and_user_config_attribute_is_kept():
    layer = fastlstm.torch.GRU(3, 4, zoneout=0.5)
    x = torch.ones(5, 2, 3)
    pytorch_gru = torch.nn.GRU(3, 4)
    pytorch_gru.load_state_dict(layer.state_dict())
    layer.zoneout = 0.0
    torch.testing.assert_close(layer(x), pytorch_gru(x))
    pytorch_gru.config = "user value"
    assert fastlstm.torch.accelerate(pytorch_gru).config == "user value"
