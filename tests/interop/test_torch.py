"""Compares imported modules, state dicts and checkpoint files with PyTorch."""

import argparse
import collections
import enum
import functools
import pathlib

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import fastlstm
from fastlstm import interop
from tests.interop.checks import assert_values_close, draw_choice
from tests.support.frameworks import import_or_skip
from tests.support.problems import sample_normal, split_state
from tests.support.strategies import layers

torch = import_or_skip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def assert_matches_module(layer, module, tolerance=1e-5):
    x = sample_normal(5, 2, module.input_size).astype(layer.dtype)
    y, state = layer(x)
    expected_y, expected_state = module.eval()(torch.from_numpy(x))
    assert_values_close(y, expected_y, tolerance)
    for actual, expected in zip(split_state(state), split_state(expected_state), strict=True):
        assert_values_close(actual, expected, tolerance)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@given(data=st.data())
def test_modules_and_their_state_dicts_match_pytorch(data):
    draw = functools.partial(draw_choice, data)
    module_class = draw(nn.LSTM, nn.GRU, nn.RNN)
    assume = {"batch_first": draw(False, True)}
    assume |= {"nonlinearity": draw("tanh", "relu")} if module_class is nn.RNN else {}
    options = {"bias": draw(True, False), "bidirectional": draw(False, True)}
    options |= {"proj_size": draw(0, 1, 3)} if module_class is nn.LSTM else {}
    dtype = draw(torch.float32, torch.float64)
    module = module_class(3, 4, draw(1, 2, 3), dtype=dtype, **options, **assume)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    assert_matches_module(interop.from_torch(module), module, tolerance)
    assert_matches_module(
        interop.from_state_dict(module.state_dict(), assume=assume), module, tolerance
    )


@pytest.mark.parametrize("module_class", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_imported_cell_matches_pytorch_at_each_step(module_class):
    assume = {"nonlinearity": "relu"} if module_class is nn.RNNCell else {}
    cell = module_class(3, 4, **assume)
    for layer in [
        interop.from_torch(cell),
        interop.from_state_dict(cell.state_dict(), assume=assume),
    ]:
        stream = layer.stream(2)
        state = None
        for x in sample_normal(4, 2, 3):
            state = cell(torch.from_numpy(x), state)
            assert_values_close(stream.step(x), split_state(state)[0])


@given(layers(widths=(3, 7)))
def test_from_torch_preserves_every_option(layer):
    import fastlstm.torch

    arguments = layer.config.get_arguments() | {"dtype": torch.float64}
    module = getattr(fastlstm.torch, layer.config.cell)(**arguments)
    module.load_state_dict(
        {name: torch.from_numpy(array) for name, array in layer.state_dict().items()}
    )
    imported = interop.from_torch(module)
    assert (imported.config, imported.params) == (layer.config, layer.params)


@given(layers(widths=(3, 7)))
def test_assume_sets_options_without_parameters(layer):
    inferred_fields = [
        "input_size",
        "hidden_size",
        "num_layers",
        "bias",
        "bidirectional",
        "proj_size",
    ]
    inferred_fields += ["peephole", "layer_norm", "dtype"]
    assume = {
        name: value
        for name, value in layer.config.get_arguments().items()
        if name not in inferred_fields
    }
    assume |= {"batch_first": layer.batch_first, "activations": layer.config.activations}
    imported = interop.from_state_dict(layer.state_dict(), assume=assume)
    assert (imported.config, imported.params) == (layer.config, layer.params)


@pytest.mark.parametrize("prefix", ["", "rnn"])
def test_options_in_state_dict_metadata_are_preserved(prefix, tmp_path):
    # A coupled LSTM has the weight shapes of a GRU.
    layer = fastlstm.LSTM(3, 4, coupled=True, cell_clip=0.5, activations=["sigmoid", "relu", "elu"])
    state = collections.OrderedDict(
        (f"{prefix}.{name}".lstrip("."), torch.tensor(array))
        for name, array in layer.params.items()
    )
    options = layer.config.get_arguments()
    state._metadata = {prefix: {"version": 1, "fastlstm_options": options}}
    torch.save({"model": state}, tmp_path / "model.pt")
    (from_file,) = interop.read_layers(tmp_path / "model.pt").values()
    assert from_file.config == interop.from_state_dict(state).config == layer.config
    assert interop.from_state_dict(state, coupled=True, cell_clip=2).config.cell_clip == 2


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("LSTM", {"coupled": True, "reverse": True}),
        ("LSTM", {"gates": "io", "peephole": "diagonal", "cell_clip": 0.1}),
        ("GRU", {"reset_after": False, "zoneout": 0.25}),
        ("RNN", {"nonlinearity": "sigmoid"}),
        ("RNN", {"activations": [("leaky_relu", 0.3)]}),
        ("LSTMCell", {"coupled": True, "proj_size": 2}),
    ],
)
def test_state_dict_import_matches_module_import(class_name, options, tmp_path):
    import fastlstm.torch

    module = getattr(fastlstm.torch, class_name)(3, 4, **options)
    path = tmp_path / "model.pt"
    model = nn.ModuleDict({"rnn": module})
    expected = interop.from_torch(module)
    torch.save({"model": model.state_dict()}, path)
    loaded = torch.load(path, weights_only=True)["model"]
    model.load_state_dict(loaded)
    for layer in (
        interop.from_state_dict(module.state_dict()),
        interop.from_state_dict(loaded),
        interop.read_layers(path)["model.rnn"],
    ):
        assert (layer.config, layer.params) == (expected.config, expected.params)


def import_from_all_sources(state, path):
    """Yields the layer "rnn" of a state dict, from memory and from both of torch.save's formats."""
    yield interop.from_state_dict(state, "rnn")
    for is_archive in (False, True):
        torch.save({"model": state}, path, _use_new_zipfile_serialization=is_archive)
        yield interop.read_layers(path)["model.rnn"]
    yield interop.from_state_dict(torch.load(path)["model"], "rnn")


@pytest.mark.parametrize("module_class", [nn.LSTM, nn.GRU])
def test_recorded_layout_applies_per_module_unless_overridden(module_class, tmp_path):
    model = nn.ModuleDict(
        {"rnn": module_class(3, 4, batch_first=True), "other": module_class(3, 4)}
    )
    state = model.state_dict()
    state._metadata["rnn"]["fastlstm_batch_first"] = True
    for layer in import_from_all_sources(state, tmp_path / "model.pt"):
        assert_matches_module(layer, model["rnn"])
    assert_matches_module(interop.from_state_dict(state, "other"), model["other"])
    assert_matches_module(interop.read_layers(tmp_path / "model.pt")["model.other"], model["other"])
    assert interop.from_state_dict(state, "rnn", batch_first=True).batch_first
    assert not interop.from_state_dict(state, "rnn", batch_first=False).batch_first


@pytest.mark.parametrize(("class_name", "options"), [("LSTM", {}), ("GRU", {"reset_after": False})])
def test_state_dict_preserves_batch_first(class_name, options, tmp_path):
    import fastlstm.torch

    module = getattr(fastlstm.torch, class_name)(3, 4, batch_first=True, **options)
    assert_matches_module(interop.from_state_dict(module.state_dict()), module)
    state = nn.ModuleDict({"rnn": module}).state_dict()
    for layer in import_from_all_sources(state, tmp_path / "model.pt"):
        assert_matches_module(layer, module)


def test_accelerated_modules_and_cells_with_options_are_accepted():
    import fastlstm.torch

    module = fastlstm.torch.accelerate(nn.Sequential(nn.GRU(3, 4, batch_first=True)))[0]
    assert_matches_module(interop.from_torch(module), module)
    cell = fastlstm.torch.LSTMCell(3, 4, peephole="diagonal", cell_clip=0.1)
    x = sample_normal(2, 3)
    assert_values_close(interop.from_torch(cell).stream(2).step(x), cell(torch.from_numpy(x))[0])


def test_from_torch_copies_weights():
    module = nn.LSTM(3, 4)
    layer = interop.from_torch(module)
    original_weight = module.weight_hh_l0.detach().clone()
    nn.init.zeros_(module.weight_hh_l0)
    assert_values_close(layer.params["weight_hh_l0"], original_weight, 0)


def test_from_torch_evaluates_parametrized_weight():
    module = nn.utils.parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0")
    module.parametrizations.weight_hh_l0.original0.data *= 2
    assert_matches_module(interop.from_torch(module), module)
    with pytest.raises(ValueError, match="weight norm"):
        interop.from_state_dict(module.state_dict())


def test_from_torch_rejects_custom_forward_hooks_and_containers():
    class Residual(nn.GRU):
        def forward(self, x):
            return x + super().forward(x)[0]

    with pytest.raises(ValueError, match="overrides forward"):
        interop.from_torch(Residual(3, 3))
    hooked_module = nn.GRU(3, 4)
    hooked_module.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="hooks"):
        interop.from_torch(hooked_module)
    with pytest.raises(TypeError, match=r"submodules: \['encoder'\]"):
        interop.from_torch(nn.ModuleDict({"encoder": nn.GRU(3, 4)}))


def test_unexpected_or_missing_key_raises():
    module = nn.LSTM(3, 4, 3, bidirectional=True)
    state = module.state_dict()
    layer = interop.from_state_dict(state)
    assert list(layer.params) == list(state)
    assert_matches_module(layer, module)
    for name in ["weight_ih_l4", "scale", "head.weight"]:
        with pytest.raises(ValueError, match=name):
            interop.from_state_dict(state | {name: torch.ones(1)})
    for name in state:
        with pytest.raises(ValueError, match=r"Missing|Unexpected|expected weight_ih"):
            interop.from_state_dict({key: state[key] for key in state if key != name})


def test_missing_or_unused_assume_key_raises():
    with pytest.raises(ValueError, match=r"assume=\{'nonlinearity': 'tanh'"):
        interop.from_state_dict(nn.RNN(3, 4).state_dict())
    with pytest.raises(ValueError, match=r"unused keys \['nonlinearity'\]"):
        interop.from_state_dict(nn.GRU(3, 4).state_dict(), assume={"nonlinearity": "relu"})


def test_prefix_selects_layer():
    model = nn.ModuleDict({"rnn": nn.GRU(3, 4), "rnn2": nn.LSTM(4, 4), "head": nn.Linear(4, 1)})
    for prefix in ["rnn", "rnn."]:
        layer = interop.from_state_dict(model.state_dict(), prefix=prefix)
        assert_matches_module(layer, model["rnn"])
    with pytest.raises(ValueError, match=r"prefixes \['rnn', 'rnn2'\]"):
        interop.from_state_dict(model.state_dict())


def test_single_layer_imports_without_prefix_and_with_keyword_overrides():
    rnn = nn.RNN(3, 4, nonlinearity="relu", batch_first=True)
    state = nn.Sequential(nn.Linear(3, 3), rnn).state_dict()
    assert_matches_module(
        interop.from_state_dict(state, nonlinearity="relu", batch_first=True), rnn
    )
    with pytest.raises(ValueError, match=r"prefixes \['1'\]"):
        interop.from_state_dict(state, "0")
    with pytest.raises(ValueError, match="batchfirst"):
        interop.from_state_dict(state, nonlinearity="relu", batchfirst=True)
    with pytest.raises(TypeError, match=r"multiple values .*nonlinearity"):
        interop.from_state_dict(state, assume={"nonlinearity": "tanh"}, nonlinearity="relu")


def convert_to_numpy(state):
    return {name: tensor.numpy() for name, tensor in state.items()}


WRITERS = {
    "model.pt": torch.save,
    "old.pth": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.npz": lambda state, path: np.savez_compressed(path, **convert_to_numpy(state)),
    "model.safetensors": lambda state, path: safetensors.numpy.save_file(
        convert_to_numpy(state), path
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_layers_preserves_order_and_applies_per_layer_assume(name, tmp_path):
    model = nn.Sequential(*(nn.GRU(3, 4) for _ in range(10)), nn.Linear(4, 3))
    model.append(nn.RNN(3, 4, 2, "relu", batch_first=True))
    WRITERS[name](model.state_dict(), tmp_path / name)
    assume = {"11": {"batch_first": True, "nonlinearity": "relu"}, "3": {"skip": True}}
    imported_layers = interop.read_layers(tmp_path / name, assume)
    assert list(imported_layers) == [str(index) for index in range(12) if index not in (3, 10)]
    for key, layer in imported_layers.items():
        assert_matches_module(layer, model[int(key)])
    with pytest.raises(ValueError, match="batchfirst for 2"):
        interop.read_layers(tmp_path / name, assume | {"2": {"batchfirst": True}})


def test_nested_state_dict_in_checkpoint_is_imported(tmp_path):
    model = nn.ModuleDict({"lstm": nn.LSTM(3, 4)})
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    torch.save(
        {"epoch": 3, "model": model.state_dict(), "optimizer": optimizer}, tmp_path / "a.ckpt"
    )
    imported_layers = interop.read_layers(tmp_path / "a.ckpt")
    assert list(imported_layers) == ["model.lstm"]
    assert_matches_module(imported_layers["model.lstm"], model["lstm"])


class Hyperparameters:
    class Mode(enum.Enum):
        FAST = 1

    class Nested:
        pass

    def __init__(self):
        self.self_reference = self
        self.mode = self.Mode.FAST
        self.nested = self.Nested()


class DictSubclass(dict):
    pass


UNRELATED_OBJECTS = [
    *[np.float64(0.5), np.arange(3), np.array([None]), np.random.default_rng(0)],
    *[
        argparse.Namespace(lr=0.1),
        Hyperparameters(),
        Hyperparameters,
        pathlib.Path("data"),
        {1, 2},
        b"\xff",
    ],
    *[collections.Counter("ab"), collections.deque([1]), functools.partial(max, 1), range(3)],
    *[torch.device("cpu"), torch.float16, torch.eye(2).to_sparse(), torch.ones(2) * 1j],
    *[nn.Linear(2, 2), [(index, 0.5) for index in range(9)]],
]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("is_archive", [True, False])
@pytest.mark.parametrize(
    ("name", "build_checkpoint"),
    [
        (
            "model",
            lambda state: {
                "model": state,
                **{f"n{index}": value for index, value in enumerate(UNRELATED_OBJECTS)},
            },
        ),
        ("layer", lambda state: {**state, "loss": np.float64(1), "weight_decay": np.float64(0)}),
        ("1", lambda state: (3, state)),
        ("runs.1.best", lambda state: {"runs": [UNRELATED_OBJECTS, DictSubclass(best=state)]}),
    ],
)
def test_other_objects_in_checkpoint_are_ignored(
    name, build_checkpoint, is_archive, protocol, tmp_path
):
    module = nn.LSTM(3, 4, 2)
    path = tmp_path / "checkpoint.pt"
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_archive}
    torch.save(build_checkpoint(module.state_dict()), path, **options)
    imported_layers = interop.read_layers(path)
    assert list(imported_layers) == [name]
    assert_matches_module(imported_layers[name], module)


def test_error_names_unsupported_checkpoint_entry(tmp_path):
    module = nn.GRU(3, 4)
    state = module.state_dict()
    biases = {name: tensor.numpy() for name, tensor in state.items() if "bias" in name}
    for content, message in [
        ({"loss": np.float64(1), "net": module}, r"'net' \(torch.nn.modules.rnn.GRU\)"),
        (module, r"the root object \(torch.nn.modules.rnn.GRU\)"),
        ((1, argparse.Namespace(state=state)), r"'1' \(argparse.Namespace\)"),
        ({"net": state | biases}, r"'net.bias_ih_l0' \(numpy"),
        (state | {"weight_hh_l0": state["weight_hh_l0"].to_sparse()}, "'weight_hh_l0'.*sparse"),
    ]:
        torch.save(content, tmp_path / "checkpoint.pt")
        with pytest.raises(ValueError, match=message):
            interop.read_layers(tmp_path / "checkpoint.pt")


@pytest.mark.parametrize("is_archive", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_checkpoint_views_and_parameters_are_imported(dtype, is_archive, tmp_path):
    storage = torch.randn(99, dtype=dtype)
    state = {
        "weight_ih_l0": storage[5:23].view(3, 6).T,
        "weight_hh_l0": storage[30:54:2].view(6, 2),
    }
    state |= {"bias_ih_l0": nn.Parameter(storage[60:66]), "bias_hh_l0": storage[98:].expand(6)}
    state["bias_ih_l0"].note = state["bias_hh_l0"].note = "An attribute changes the pickle."
    torch.save(state, tmp_path / "views.pt", _use_new_zipfile_serialization=is_archive)
    layer = interop.read_layers(tmp_path / "views.pt")["layer"]
    assert layer.params == interop.from_state_dict(state).params


def test_checkpoint_without_checksums_is_imported(tmp_path):
    module = nn.GRU(3, 4)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(module.state_dict(), tmp_path / "model.pt")
    assert_matches_module(interop.read_layers(tmp_path / "model.pt")["layer"], module)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_become_float32(dtype, tmp_path):
    import safetensors.torch

    module = nn.GRU(3, 4, dtype=dtype)
    safetensors.torch.save_file(module.state_dict(), tmp_path / "half.safetensors")
    imported_layers = [interop.from_torch(module)]
    imported_layers += interop.read_layers(tmp_path / "half.safetensors").values()
    for layer in imported_layers:
        assert_matches_module(layer, module.float())


def test_fastlstm_file_raises_with_hint_to_use_load(tmp_path):
    fastlstm.GRU(3, 4, reset_after=False).save(tmp_path / "own.safetensors")
    with pytest.raises(ValueError, match=r"fastlstm\.load"):
        interop.read_layers(tmp_path / "own.safetensors")
