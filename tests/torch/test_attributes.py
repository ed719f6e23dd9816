"""Options and torch.nn attributes are readable, and an assignment takes effect or raises."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fastlstm.torch
from fastlstm import interop
from fastlstm.torch import accelerate
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    assert_tensors_equal,
    compute_results,
    create_module_pair,
    create_random_tensor,
    flatten_tensors,
    uses_engine,
)

LSTM_KINDS = ["LSTM", "LSTMCell"]
GRU_KINDS = ["GRU", "GRUCell"]
RNN_KINDS = ["RNN", "RNNCell"]
ASSIGNABLE_OPTIONS = [
    *((kind, "reverse", True) for kind in LAYER_KINDS),
    *((kind, "recurrent_dropout", 0.5) for kind in LAYER_KINDS),
    *((kind, name, 0.25) for kind in LAYER_KINDS + CELL_KINDS for name in ("zoneout", "gate_clip")),
    *((kind, "cell_clip", 0.1) for kind in LSTM_KINDS),
    *((kind, "activations", ["hard_sigmoid", "relu", "elu"]) for kind in LSTM_KINDS),
    *((kind, "reset_after", False) for kind in GRU_KINDS),
    *((kind, "activations", [name]) for kind in RNN_KINDS for name in ("relu", "elu")),
]
STRUCTURAL_OPTIONS = [
    *((kind, "coupled", True) for kind in LSTM_KINDS),
    *((kind, "gates", "io") for kind in LSTM_KINDS),
    *((kind, "peephole", "full") for kind in LSTM_KINDS),
    *((kind, "layer_norm", True) for kind in LSTM_KINDS + GRU_KINDS),
    ("LSTMCell", "proj_size", 2),
]


def construct_module(kind, *arguments, **keywords):
    torch.manual_seed(0)
    return getattr(fastlstm.torch, kind)(*arguments, **{"dtype": torch.float64, **keywords})


def create_accelerated_module(kind, *arguments, **keywords):
    return accelerate(create_module_pair(kind, *arguments, **keywords)[1])


def create_subclass_module(kind, *arguments):
    torch.manual_seed(0)
    return type("Subclass", (getattr(fastlstm.torch, kind),), {})(*arguments, dtype=torch.float64)


def create_accelerated_subclass_module(kind, *arguments):
    torch.manual_seed(0)
    return accelerate(type("Subclass", (getattr(nn, kind),), {})(*arguments, dtype=torch.float64))


FACTORIES = [
    construct_module,
    create_accelerated_module,
    create_subclass_module,
    create_accelerated_subclass_module,
]


def compute_seeded_results(module, x):
    torch.manual_seed(1)
    return compute_results(module, x)


@pytest.mark.parametrize("create_module", FACTORIES)
@pytest.mark.parametrize(("kind", "name", "value"), ASSIGNABLE_OPTIONS)
def test_assigned_option_matches_constructor_option(create_module, kind, name, value):
    module = create_module(kind, 3, 5)
    expected = construct_module(kind, 3, 5, **{name: value})
    x = create_random_tensor(6, 3)
    default = getattr(module, name)
    initial_results = compute_seeded_results(module, x)
    setattr(module, name, value)
    assert getattr(module, name) == getattr(expected.config, name) != default
    assert_tensors_equal(compute_seeded_results(module, x), compute_seeded_results(expected, x))
    assert_tensors_equal(
        compute_seeded_results(copy.deepcopy(module), x), compute_seeded_results(expected, x)
    )
    setattr(module, name, default)
    assert_tensors_equal(compute_seeded_results(module, x), initial_results)


@pytest.mark.parametrize("create_module", FACTORIES)
@pytest.mark.parametrize(("kind", "name", "value"), STRUCTURAL_OPTIONS)
def test_assigning_option_that_requires_other_parameters_raises(create_module, kind, name, value):
    module = create_module(kind, 3, 5)
    default = getattr(module, name)
    with pytest.raises(AttributeError, match="shapes or presence of the parameters"):
        setattr(module, name, value)
    assert getattr(module, name) == default
    assert getattr(construct_module(kind, 3, 5, **{name: value}), name) == value


@pytest.mark.parametrize(
    ("kind", "name", "value", "error", "message"),
    [
        ("GRU", "coupled", True, AttributeError, "GRU has no option coupled"),
        ("LSTMCell", "reverse", True, AttributeError, "LSTMCell has no option reverse"),
        ("LSTM", "zoneout", 2, ValueError, "zoneout is 2"),
        ("LSTM", "zoneout", torch.tensor(0.5), TypeError, "expected a number"),
        ("LSTM", "dropout", 2, ValueError, "dropout is 2"),
        ("LSTM", "mode", "GRU", AttributeError, "expected 'LSTM'"),
        ("RNN", "mode", "GRU", ValueError, "mode is 'GRU'"),
        ("RNN", "nonlinearity", "relu", AttributeError, "Assign mode"),
        ("RNNCell", "nonlinearity", "gelu", ValueError, "nonlinearity is 'gelu'"),
    ],
)
def test_rejected_assignment_leaves_module_unchanged(kind, name, value, error, message):
    fastlstm_module, pytorch_module = create_module_pair(kind, 3, 5)
    with pytest.raises(error, match=message):
        setattr(fastlstm_module, name, value)
    assert fastlstm_module.config == construct_module(kind, 3, 5).config
    x = create_random_tensor(4, 3)
    assert_tensors_close(fastlstm_module(x), pytorch_module(x))


def try_call(module, x):
    try:
        return flatten_tensors(module(x))
    except RuntimeError, ValueError:
        return None


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("create_module", [construct_module, create_accelerated_module])
@pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS)
@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        ({"num_layers": 2}, "num_layers", 1),
        ({}, "num_layers", 2),
        ({"bidirectional": True}, "bidirectional", False),
        ({}, "bidirectional", True),
        ({}, "bias", False),
        ({"bias": False}, "bias", True),
        ({}, "batch_first", True),
        ({}, "hidden_size", 4),
        ({}, "input_size", 2),
    ],
)
def test_assigned_torch_nn_attribute_gives_same_output_or_error(
    create_module, kind, options, name, value
):
    if kind in CELL_KINDS:
        options = {key: value for key, value in options.items() if key == "bias"}
    # In float32, oneDNN does not validate hidden_size against the weight shapes, and misreads them.
    dtype = torch.float64 if name == "hidden_size" else torch.float32
    fastlstm_module = create_module(kind, 3, 5, dtype=dtype, **options)
    pytorch_module = create_module_pair(kind, 3, 5, dtype=dtype, **options)[1]
    x = torch.randn((4, 3) if kind in CELL_KINDS else (4, 2, 3), dtype=dtype)
    default = getattr(pytorch_module, name, None)
    for assigned in (value, default):
        setattr(fastlstm_module, name, assigned)
        setattr(pytorch_module, name, assigned)
        assert_tensors_close(try_call(fastlstm_module, x), try_call(pytorch_module, x), 1e-6)
    assert uses_engine(fastlstm_module.double())


def test_inconsistent_attributes_raise_if_module_has_cell_options():
    gru = construct_module("GRU", 3, 5, 2, reverse=True)
    gru.num_layers = 1
    for call in (lambda: gru(create_random_tensor(4, 3)), lambda: interop.from_torch(gru)):
        with pytest.raises(ValueError, match="but its attributes describe"):
            call()


@pytest.mark.parametrize("is_assigned_before_accelerate", [False, True])
def test_rnn_mode_selects_activation(is_assigned_before_accelerate):
    fastlstm_module, pytorch_module = create_module_pair("RNN", 3, 5)
    pytorch_module.mode = "RNN_RELU"
    if is_assigned_before_accelerate:
        fastlstm_module = accelerate(copy.deepcopy(pytorch_module))
    else:
        fastlstm_module.mode = "RNN_RELU"
        assert fastlstm_module.nonlinearity == "relu"
    x = create_random_tensor(4, 3)
    assert_tensors_close(compute_results(fastlstm_module, x), compute_results(pytorch_module, x))
    assert interop.from_torch(pytorch_module).config == fastlstm_module.config


class OptionNamedAttributes:
    reverse = coupled = activations = None

    def __init__(self):
        super().__init__(3, 5, dtype=torch.float64)
        self.reverse = True
        self.coupled = None
        self.layer_norm = nn.LayerNorm(5, dtype=torch.float64)
        self.gates = nn.Parameter(torch.ones(5))
        self.register_buffer("peephole", torch.ones(5))
        self.add_module("zoneout", nn.Identity())

    def clear_activations(self):
        self.activations = []


class PyTorchSubclass(OptionNamedAttributes, nn.LSTM):
    pass


class FastlstmSubclass(OptionNamedAttributes, fastlstm.torch.LSTM):
    pass


@pytest.mark.parametrize("create_module", [FastlstmSubclass, lambda: accelerate(PyTorchSubclass())])
def test_subclass_keeps_attributes_named_like_options(create_module):
    pytorch_module = PyTorchSubclass()
    fastlstm_module = pickle.loads(pickle.dumps(create_module()))
    x = create_random_tensor(4, 3)
    fastlstm_module.load_state_dict(pytorch_module.state_dict())
    fastlstm_module.clear_activations()
    fastlstm_module.coupled = True
    assert (fastlstm_module.reverse, fastlstm_module.coupled, fastlstm_module.activations) == (
        True,
        True,
        [],
    )
    assert_tensors_close(
        fastlstm_module.layer_norm(fastlstm_module(x)[0]),
        pytorch_module.layer_norm(pytorch_module(x)[0]),
    )
    assert_tensors_equal(
        [fastlstm_module.gates, fastlstm_module.peephole],
        [pytorch_module.gates, pytorch_module.peephole],
    )
    assert uses_engine(fastlstm_module)


def test_fastlstm_subclass_can_assign_rates_and_constructor_options():
    class Subclass(fastlstm.torch.GRU):
        def __init__(self):
            super().__init__(3, 5, reverse=True)
            self.reverse = False
            self.zoneout = 0.5

    assert Subclass().config == fastlstm.torch.GRU(3, 5, zoneout=0.5).config


def test_hook_can_store_outputs_under_option_name():
    lstm = fastlstm.torch.LSTM(3, 5)
    lstm.register_forward_hook(lambda module, _, outputs: setattr(module, "activations", outputs))
    assert lstm(torch.ones(4, 3)) is lstm.activations


def test_compiled_code_recompiles_for_changed_option():
    gru = construct_module("GRU", 3, 5)
    x = create_random_tensor(4, 3)
    call = torch.compile(lambda x: (gru(x)[0], gru.reverse), fullgraph=True, backend="aot_eager")
    for reverse in (False, True):
        gru.reverse = reverse
        assert_tensors_equal(call(x), (gru(x)[0], reverse))
