"""Compares imports from Keras 2 and TensorFlow 1 with the outputs in fixtures/outputs.npz."""

import shutil

import numpy as np
import pytest

from fastlstm import interop
from tests.interop.checks import FIXTURE_DIRECTORY, assert_values_close
from tests.support.frameworks import import_or_skip
from tests.support.problems import sample_normal

RECORDED_ARRAYS = dict(np.load(FIXTURE_DIRECTORY / "outputs.npz"))


def apply_layers(layers, x):
    for layer in layers.values():
        x = layer(x)[0]
    return x


def copy_with_keras_version(version, directory):
    h5py = import_or_skip("h5py")
    path = shutil.copy(FIXTURE_DIRECTORY / "keras2.h5", directory)
    with h5py.File(path, "r+") as file:
        file["model_weights"].attrs["keras_version"] = version
    return path


@pytest.mark.parametrize("name", ["keras2.h5", "keras2.keras"])
def test_keras_2_model_with_bidirectional_lstm_matches_recorded_output(name):
    import_or_skip("h5py")
    model = interop.read_model(FIXTURE_DIRECTORY / name)
    assert_values_close(model(RECORDED_ARRAYS["tokens"])[0], RECORDED_ARRAYS["chain"])
    assert list(interop.read_layers(FIXTURE_DIRECTORY / name)) == [
        "both",
        "inner/gru",
        "backwards",
        "stack",
    ]


@pytest.mark.parametrize(("version", "value"), [("2.3.1", 0.7), ("2.22.0", 0.7), ("3.0.0", 2 / 3)])
def test_hard_sigmoid_slope_depends_on_keras_version(version, value, tmp_path):
    model = interop.read_model(copy_with_keras_version(version, tmp_path))
    assert model[-1]([1.0]) == pytest.approx(value)
    name, slope, offset = model[1].config.activations[0]
    assert (name, slope + offset) == ("hard_sigmoid", pytest.approx(value))


@pytest.mark.parametrize(
    ("version", "repeats_output"), [("2.3.1", 1), ("2.2.4-tf", 0), ("2.10.0", 0)]
)
def test_bidirectional_zeroes_padding_only_since_tf_keras(version, repeats_output, tmp_path):
    layer = interop.read_layers(copy_with_keras_version(version, tmp_path))["both"]
    y = layer(sample_normal(4, 3), mask=[1, 1, 0, 1])[0]
    assert_values_close(y[2], repeats_output * np.r_[y[1, :2], y[3, 2:]], 0)


def test_unknown_keras_version_requires_supports_masking(tmp_path):
    path = copy_with_keras_version("3.17.0", tmp_path)
    tokens = RECORDED_ARRAYS["tokens"]
    with pytest.raises(ValueError, match="supports_masking"):
        interop.read_model(path)
    outputs = [
        interop.read_model(path, {"supports_masking": supports_masking})(tokens)[0]
        for supports_masking in (True, False)
    ]
    assert np.abs(outputs[0] - outputs[1]).max() > 1e-3
    for version, expected in zip(["3.15.1", "3.16.0"], outputs, strict=True):
        y = interop.read_model(copy_with_keras_version(version, tmp_path))(tokens)[0]
        assert_values_close(y, expected, 0)


def test_legacy_weights_file_requires_assume():
    import_or_skip("h5py")
    path = FIXTURE_DIRECTORY / "keras2_weights.h5"
    with pytest.raises(
        ValueError, match="activation, recurrent_activation, go_backwards, merge_mode"
    ):
        interop.read_layers(path)
    assume = {"activation": "tanh", "recurrent_activation": "hard_sigmoid", "go_backwards": False}
    layers = interop.read_layers(path, assume | {"merge_mode": "sum"})
    assert list(layers) == ["both", "gru"]
    assert_values_close(
        apply_layers(layers, RECORDED_ARRAYS["x"]), RECORDED_ARRAYS["weights_alone"]
    )
    with pytest.raises(ValueError, match="weights-only"):
        interop.read_model(path)


def test_time_major_is_preserved():
    import_or_skip("h5py")
    layers = interop.read_layers(FIXTURE_DIRECTORY / "keras2_time_major.h5")
    assert_values_close(apply_layers(layers, RECORDED_ARRAYS["x"]), RECORDED_ARRAYS["time_major"])


def test_keras_2_call_arguments_are_parsed():
    import_or_skip("h5py")
    x = RECORDED_ARRAYS["call_x"]
    model = interop.read_model(FIXTURE_DIRECTORY / "keras2_call_harmless.h5")
    assert_values_close(model(x)[0], RECORDED_ARRAYS["call_harmless"])
    for read in (interop.read_model, interop.read_layers):
        with pytest.raises(ValueError, match=r"constant initial_state.*passes_state"):
            read(FIXTURE_DIRECTORY / "keras2_call_state.h5")
    model = interop.read_model(FIXTURE_DIRECTORY / "keras2_call_state.h5", {"passes_state": True})
    assert_values_close(model(x, [np.ones((1, 4, 2))])[0], RECORDED_ARRAYS["call_state"])


def test_keras_2_mask_none_removes_propagated_mask():
    import_or_skip("h5py")
    path = FIXTURE_DIRECTORY / "keras2_call_no_mask.h5"
    unmasked = interop.read_layers(path)["gru"](RECORDED_ARRAYS["call_x"])[0]
    assert_values_close(unmasked, RECORDED_ARRAYS["call_no_mask"])
    with pytest.raises(ValueError, match="'gru' is called with mask=None"):
        interop.read_model(path)


def test_cudnn_weights_are_converted():
    import_or_skip("h5py")
    layers = interop.read_layers(FIXTURE_DIRECTORY / "keras2_cudnn.h5", {"go_backwards": False})
    assert_values_close(apply_layers(layers, RECORDED_ARRAYS["x"]), RECORDED_ARRAYS["cudnn"])


def test_forget_bias_is_added_before_the_sigmoid():
    layer = interop.from_tf1(np.zeros((2, 4)), np.zeros(4), forget_bias=1)
    _, (h, c) = layer([[0.0]], ([[0.0]], [[1.0]]))
    assert (c.item(), h.item()) == pytest.approx((0.731059, 0.311856), abs=1e-6)


def test_block_lstm_op_matches_recorded_output():
    block = {name.removeprefix("block_"): array for name, array in RECORDED_ARRAYS.items()}
    peepholes = [block[name] for name in ("wci", "wcf", "wco")]
    layer = interop.from_tf1(
        block["w"], block["b"], forget_bias=1, cell_clip=3, peepholes=peepholes
    )
    y, (_, c) = layer(RECORDED_ARRAYS["x"], (block["h_prev"][None], block["cs_prev"][None]))
    assert_values_close(y, block["y"])
    assert_values_close(c[0], block["c"])


def test_projected_lstm_cell_matches_recorded_output():
    layer = interop.from_tf1(
        RECORDED_ARRAYS["cell_kernel"],
        RECORDED_ARRAYS["cell_bias"],
        forget_bias=0.7,
        cell_clip=0.5,
        peepholes=[RECORDED_ARRAYS[f"cell_w_{gate}_diag"] for gate in "ifo"],
        projection=RECORDED_ARRAYS["cell_projection_kernel"],
        batch_first=True,
    )
    assert_values_close(layer(RECORDED_ARRAYS["x"])[0], RECORDED_ARRAYS["cell_y"])


def test_negative_cell_clip_disables_clipping():
    layer = interop.from_tf1(sample_normal(5, 8), sample_normal(8), forget_bias=0, cell_clip=-1)
    assert layer.config.cell_clip is None


@pytest.mark.parametrize(
    "invalid_argument",
    [
        {"kernel": sample_normal(2, 8)},
        {"kernel": sample_normal(5, 9)},
        {"bias": sample_normal(4)},
        {"peepholes": [[1]]},
    ],
)
def test_shape_error_names_argument(invalid_argument):
    with pytest.raises(ValueError, match=f"{next(iter(invalid_argument))} has shape"):
        interop.from_tf1(
            **{"kernel": sample_normal(5, 8), "bias": sample_normal(8), **invalid_argument},
            forget_bias=1,
        )
