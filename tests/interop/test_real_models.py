"""Compares the imports of published models with runs that do not use the importer."""

import numpy as np
import pytest

from fastlstm import interop
from tests.interop.checks import assert_values_close, run_onnx
from tests.support.frameworks import import_or_skip
from tests.support.problems import sample_normal

KERAS_DEFAULTS = {"activation": "tanh", "recurrent_activation": "sigmoid", "go_backwards": False}


def add_graph_outputs(model, names):
    onnx = import_or_skip("onnx")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return model


def assert_matches_pytorch(layer, **weights):
    torch = import_or_skip("torch")
    lstm = torch.nn.LSTM(layer.config.input_size, 128, batch_first=layer.config.batch_first)
    lstm.load_state_dict({f"{name}_l0": torch.tensor(array) for name, array in weights.items()})
    x = sample_normal(6, 7, lstm.input_size)
    assert_values_close(layer(x)[0], lstm(torch.from_numpy(x))[0])


def test_silero_with_one_node_matches_onnx_runtime_on_speech(data_directory):
    import_or_skip("onnx")
    case = np.load(data_directory / "data/silero_vad_case.npz")
    (layer,) = interop.read_layers(
        data_directory / "models/silero-vad/silero_vad_16k_sequence.onnx"
    ).values()
    assert_values_close(layer(case["x"])[0], case["y"].reshape(-1, 1, 128))


def test_silero_as_safetensors_matches_pytorch(data_directory):
    from safetensors.numpy import load_file

    path = data_directory / "models/silero-vad/silero_vad_16k.safetensors"
    weights = {
        key.removeprefix("lstm_cell."): array
        for key, array in load_file(path).items()
        if "lstm" in key
    }
    assert_matches_pytorch(interop.read_layers(path)["lstm_cell"], **weights)


@pytest.mark.parametrize(("branch", "sample_rate"), [("then", 16000), ("else", 8000)])
def test_silero_with_nested_branches_matches_onnx_runtime(branch, sample_rate, data_directory):
    onnx = import_or_skip("onnx")
    path = data_directory / "models/silero-vad/silero_vad_nested_if.onnx"
    layers = interop.read_layers(path)
    model = onnx.load(path)
    assert len(layers) == 4

    # Each branch also returns its encoder's output, which is the input of its LSTMs.
    (if_node,) = (node for node in model.graph.node if node.op_type == "If")
    for attribute in if_node.attribute:
        encoder_output = [node.output[0] for node in attribute.g.node if node.op_type == "Relu"][3]
        attribute.g.output.append(onnx.helper.make_empty_tensor_value_info(encoder_output))
    if_node.output.append("encoded")
    state = sample_normal(2, 3, 128) / 2
    inputs = {
        "input": sample_normal(3, sample_rate * 36 // 1000) / 10,
        "state": state,
        "sr": np.array(sample_rate),
    }
    expected = run_onnx(add_graph_outputs(model, ["encoded"]), inputs)
    branch_layers = [layer for name, layer in layers.items() if name.startswith(f"If_0_{branch}")]
    assert len(branch_layers) == 2
    for layer in branch_layers:
        final_state = layer(expected["encoded"].transpose(2, 0, 1), tuple(state[:, None]))[1]
        assert_values_close(np.concatenate(final_state), expected["stateN"])


def test_unrolled_silero_is_rejected(data_directory):
    import_or_skip("onnx")
    with pytest.raises(ValueError, match=r"no LSTM, GRU or RNN node.*unrolled"):
        interop.read_layers(data_directory / "models/silero-vad/silero_vad_unrolled.onnx")


def test_dtln_in_both_formats_matches_onnx_runtime(data_directory):
    onnx = import_or_skip("onnx")
    import_or_skip("h5py")
    directory = data_directory / "models/dtln"
    model = onnx.load(directory / "model_1.onnx")
    onnx_layers = interop.read_layers(directory / "model_1.onnx")
    h5_layers = interop.read_layers(directory / "model.h5", KERAS_DEFAULTS)
    assert list(onnx_layers) == ["lstm_4", "lstm_5"]
    assert list(h5_layers) == ["lstm", "lstm_1", "lstm_2", "lstm_3"]
    x = np.abs(sample_normal(9, 1, 257))
    state = np.zeros((1, 2, 128, 2), np.float32)
    for step in x:
        state = run_onnx(model, {"input_2": step[None], "input_3": state})["tf_op_layer_stack_2"]
    for layers in (onnx_layers, h5_layers):
        y = x[:, 0]
        for layer, expected in zip(layers.values(), state[0], strict=False):
            y, final_state = layer(y)
            assert_values_close(np.concatenate(final_state).T, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_lstm_of_dtln_matches_keras(data_directory):
    h5py = import_or_skip("h5py")
    keras = import_or_skip("keras")
    path = data_directory / "models/dtln/model.h5"
    with h5py.File(path) as file:
        for name, layer in interop.read_layers(path, KERAS_DEFAULTS).items():
            keras_layer = keras.layers.LSTM(128, return_sequences=True)
            x = sample_normal(2, 7, layer.config.input_size)
            keras_layer(x)
            keras_layer.set_weights(
                [file[name][key][()] for key in file[name].attrs["weight_names"]]
            )
            assert_values_close(layer(x)[0], keras_layer(x))


def test_textgenrnn_with_cudnn_layout_matches_pytorch(data_directory):
    h5py = import_or_skip("h5py")
    path = data_directory / "models/textgenrnn/textgenrnn_weights.hdf5"
    layers = interop.read_layers(path, {"go_backwards": False})
    assert list(layers) == ["rnn_1", "rnn_2"]
    with h5py.File(path) as file:
        for name, layer in layers.items():
            kernel, recurrent_kernel, bias = (
                file[name][key][()] for key in file[name].attrs["weight_names"]
            )
            # Keras passed each gate's columns to cuDNN as a flat buffer, in PyTorch's layout.
            weight_ih, weight_hh = (
                array.reshape(-1, 4, 128).swapaxes(0, 1).reshape(512, -1)
                for array in (kernel, recurrent_kernel)
            )
            assert_matches_pytorch(
                layer,
                weight_ih=weight_ih,
                weight_hh=weight_hh,
                bias_ih=bias[:512],
                bias_hh=bias[512:],
            )
