"""`load_state_dict` rejects a state dict that was saved with incompatible cell options."""

import pytest
import torch
from torch import nn

import fastlstm
import fastlstm.torch
from tests.support.torch_modules import assert_tensors_equal, save_to_buffer

OPTIONS = [
    ("LSTM", "reverse", True),
    ("LSTM", "zoneout", 0.1),
    ("LSTM", "cell_clip", 0.5),
    ("GRU", "reset_after", False),
    ("GRUCell", "gate_clip", 0.5),
    ("RNN", "activations", ["sigmoid"]),
    ("LSTMCell", "activations", [("hard_sigmoid", 0.25, 0.5), "tanh", "tanh"]),
]


def make_model(kind, **options):
    return nn.Sequential(getattr(fastlstm.torch, kind)(3, 5, **options)).eval()


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(("kind", "name", "value"), OPTIONS)
def test_mismatched_option_raises_and_leaves_module_unchanged(kind, name, value, is_quantized):
    source = make_model(kind, **{name: value})
    target = make_model(kind)
    x = torch.randn(4, 3)
    if is_quantized:
        fastlstm.torch.quantize(nn.ModuleList([source, target]), "int16")
    state_dict = torch.load(save_to_buffer(source.state_dict()))
    initial_outputs = target(x)
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=f"In 0: .* module with {name}=.* has {name}="):
            target.load_state_dict(state_dict, strict)
    assert_tensors_equal(target(x), initial_outputs)
    setattr(target[0], name, value)
    target.load_state_dict(state_dict)
    assert_tensors_equal(target(x), source(x))


def test_mismatched_gates_with_equal_shapes_raise():
    with pytest.raises(RuntimeError, match=r"gates='io'.*gates='if'"):
        make_model("LSTM", gates="if").load_state_dict(make_model("LSTM", gates="io").state_dict())


def test_numpy_layer_validates_state_dict_options():
    state_dict = fastlstm.torch.GRU(3, 5, reset_after=False).state_dict()
    with pytest.raises(ValueError, match="reset_after=False"):
        fastlstm.GRU(3, 5).load_state_dict(state_dict)
    assert not any(fastlstm.GRU(3, 5, reset_after=False).load_state_dict(state_dict))


@pytest.mark.parametrize(
    "make_state_dict",
    [
        lambda: nn.Sequential(nn.LSTM(3, 5)).state_dict(),
        lambda: dict(make_model("LSTM", reverse=True).state_dict()),
        lambda: make_model("LSTM", recurrent_dropout=0.2, batch_first=True).state_dict(),
    ],
    ids=["torch.nn", "plain dict", "same equations"],
)
def test_state_dict_without_conflicting_options_loads(make_state_dict):
    target = make_model("LSTM", zoneout=0.1)
    state_dict = make_state_dict()
    target.load_state_dict(state_dict)
    assert_tensors_equal(dict(target.state_dict()), dict(state_dict))


def test_options_are_ignored_if_module_weights_are_absent():
    source, target = (make_model("LSTM", reverse=r).append(nn.Linear(5, 1)) for r in (True, False))
    state_dict = source.state_dict()
    for key in [key for key in state_dict if key.startswith("0.")]:
        del state_dict[key]
    target.load_state_dict(state_dict, strict=False)
    assert_tensors_equal(target[1].weight, source[1].weight)
