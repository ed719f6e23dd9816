"""save, load, pickle and deepcopy."""

import copy
import hashlib
import json
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fastlstm
from fastlstm._core.saving import file_format
from fastlstm._core.saving.reading import InputFile
from tests.support.address_space import get_outcomes_near_limit
from tests.support.assertions import assert_allclose, assert_array_equal, assert_bitwise_equal
from tests.support.platforms import get_python_output
from tests.support.problems import create_random_layer, make_problem
from tests.support.strategies import layers

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved_path(tmp_path):
    path = tmp_path / "layer.safetensors"
    create_random_layer("LSTM", 3, 4).save(path)
    return path


def rewrite_metadata(path, format_version="1", model="{}"):
    """Format version 1 has no checksum, so modified metadata reaches the later validation."""
    metadata = {"format": "fastlstm", "format_version": format_version, "model": model}
    save_file(load_file(path), path, metadata)


@given(data=st.data(), dtype=st.sampled_from(["float32", "float64"]))
def test_layer_round_trips_through_save_pickle_and_copy(tmp_path, data, dtype):
    layer = data.draw(layers(dtype=dtype, widths=(1, 6)))
    expected = make_problem(layer, 3, 2).train()
    layer.save(tmp_path / "layer")
    for clone in (
        fastlstm.load(tmp_path / "layer"),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer),
    ):
        assert (type(clone), clone.config) == (type(layer), layer.config)
        assert_bitwise_equal(make_problem(clone, 3, 2).train(), expected)


def test_format_version_1_file_loads():
    layer = fastlstm.load(FIXTURES / "format_1.safetensors")
    case = json.loads((FIXTURES / "format_1.json").read_text())
    assert_allclose(layer(case["x"])[0], case["y"], rtol=0, atol=1e-6)


def test_deep_copy_has_independent_weights_and_keeps_attributes():
    layer = create_random_layer("RNN", 1, 1)
    layer.note = "kept"
    clone = copy.deepcopy(layer)
    clone.params["bias_ih_l0"] = [7]
    assert layer.params["bias_ih_l0"] != 7
    assert clone.note == "kept"


def test_saved_tensors_use_pytorch_names(saved_path):
    assert_bitwise_equal(load_file(saved_path), create_random_layer("LSTM", 3, 4).state_dict())


def test_truncated_file_is_rejected(saved_path):
    content = saved_path.read_bytes()
    for size in (0, 5, 100, len(content) - 1):
        saved_path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=r"layer\.safetensors.*truncated"):
            fastlstm.load(saved_path)


def test_file_of_other_format_is_rejected(saved_path):
    save_file({"weight": np.zeros(2)}, saved_path)
    with pytest.raises(ValueError, match="safetensors metadata has format"):
        fastlstm.load(saved_path)
    saved_path.write_bytes(pickle.dumps(fastlstm.RNN(1, 1)))
    with pytest.raises(ValueError, match="not a safetensors file"):
        fastlstm.load(saved_path)


def test_newer_format_version_error_suggests_upgrade(saved_path):
    rewrite_metadata(saved_path, format_version="3")
    with pytest.raises(ValueError, match=r"format_version is '3'.*Upgrade"):
        fastlstm.load(saved_path)


@pytest.mark.parametrize(
    "model",
    [
        "{",
        "[]",
        "[" * 100_000,
        '{"kind": "Path", "arguments": {}}',
        '{"kind": "LSTM", "arguments": {"input_size": 3}}',
        '{"kind": "LSTM", "arguments": {"input_size": 3, "hidden_size": 30000}}',
        '{"kind": "LSTM", "arguments": {"input_size": 3, "hidden_size": 4, "colour": 1}}',
        '{"kind": "LSTM", "arguments": {"input_size": 3, "hidden_size": 4, "bias": false}}',
        '{"kind": "GRU", "arguments": {"input_size": 3, "hidden_size": 4, "proj_size": 2}}',
    ],
    ids=lambda model: model[:80],
)
def test_invalid_model_metadata_is_rejected(saved_path, model):
    rewrite_metadata(saved_path, model=model)
    with pytest.raises(ValueError, match="Cannot load"):
        fastlstm.load(saved_path)


def test_missing_file_is_named_in_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        fastlstm.load(tmp_path / "absent")


def test_checksum_detects_zeroed_weights(saved_path):
    create_random_layer("LSTM", 32, 32).save(saved_path)
    content = saved_path.read_bytes()
    saved_path.write_bytes(content[:8192] + bytes(4096) + content[12288:])
    with pytest.raises(ValueError, match=r"layer\.safetensors.*checksum"):
        fastlstm.load(saved_path)


def test_bit_flip_in_any_byte_is_detected(saved_path):
    create_random_layer("RNN", 1, 2, gate_clip=2.5).save(saved_path)
    content = saved_path.read_bytes()
    for index, byte in enumerate(content):
        saved_path.write_bytes(content[:index] + bytes([byte ^ 1]) + content[index + 1 :])
        with pytest.raises(ValueError, match="Cannot load"):
            fastlstm.load(saved_path)


def test_checksum_matches_documented_definition(saved_path):
    fastlstm.RNN(1, 1, bias=False).save(saved_path)
    tensors = load_file(saved_path)
    with safe_open(saved_path, "numpy") as file:
        metadata = file.metadata()
    content = metadata["model"].encode()
    content += b"\nweight_hh_l0 float32 [1, 1]\n" + tensors["weight_hh_l0"].tobytes()
    content += b"\nweight_ih_l0 float32 [1, 1]\n" + tensors["weight_ih_l0"].tobytes()
    assert metadata["format_version"] == "2"
    assert metadata["sha256"] == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_parameters_pickle_as_dict_and_tapes_and_streams_raise(protocol):
    layer = create_random_layer("RNN", 1, 2)
    assert layer.params == pickle.loads(pickle.dumps(layer.params, protocol))
    for unpicklable in (layer.forward([[1]])[2], layer.stream()):
        with pytest.raises(TypeError, match=type(unpicklable).__name__):
            pickle.dumps(unpicklable, protocol)


def test_all_dtypes_and_shapes_are_compatible_with_safetensors_package(saved_path):
    dtypes = ["?", "f2", "f4", "f8", *(kind + size for kind in "iu" for size in "1248")]
    values = np.arange(15).reshape(3, 5)
    tensors = {f"é {dtype}": values.astype(dtype) for dtype in dtypes}
    tensors |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "transposed": values.T}
    file_format.write(saved_path, {}, tensors)
    with safe_open(saved_path, "numpy") as file:
        metadata = file.metadata()
        from_package = file.get_tensors()
    save_file(from_package, saved_path.with_name("rewritten"), metadata)
    for actual in (from_package, file_format.read(saved_path.with_name("rewritten"))[1]):
        assert actual.keys() == tensors.keys()
        for name, expected in tensors.items():
            assert_array_equal(actual[name], expected, strict=True)


def test_saving_copies_no_weights_and_reading_copies_them_once(saved_path):
    layer = fastlstm.RNN(4096, 128)
    tracemalloc.start()
    try:
        layer.save(saved_path)
        save_peak = tracemalloc.get_traced_memory()[1]
        file_format.read(saved_path)
        read_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert save_peak < 0.25 * saved_path.stat().st_size
    assert read_peak < 1.25 * saved_path.stat().st_size


@pytest.mark.parametrize(("kept_fraction", "reason"), [(0.5, "truncated"), (1, "modified")])
def test_file_without_checksum_modified_during_load_is_rejected(
    saved_path, kept_fraction, reason, monkeypatch
):
    fastlstm.RNN(4096, 128).save(saved_path)
    rewrite_metadata(saved_path, model=json.dumps(file_format.read(saved_path)[0]))
    os.utime(saved_path, (0, 0))  # The overwrite then changes mtime at any clock resolution.
    content = bytes(int(saved_path.stat().st_size * kept_fraction))
    readinto = InputFile.readinto

    def overwrite_and_read(file, buffer):
        saved_path.write_bytes(content)
        return readinto(file, buffer)

    monkeypatch.setattr(InputFile, "readinto", overwrite_and_read)
    with pytest.raises(ValueError, match=reason):
        fastlstm.load(saved_path)


@pytest.mark.slow
def test_load_during_overwrite_returns_intact_layer_or_raises(saved_path):
    get_python_output(f"""
        import pathlib, threading
        import fastlstm

        path = pathlib.Path({str(saved_path)!r})
        layers = [fastlstm.RNN(8192, 64, seed=seed) for seed in (0, 1)]
        contents = []
        for layer in layers:
            layer.save(path)
            contents.append(path.read_bytes())
        error_count = 0
        for index in range(100):
            writer = threading.Timer(index * 2e-5, path.write_bytes, [contents[index % 2]])
            writer.start()
            while writer.is_alive():
                try:
                    assert fastlstm.load(path).params in [layer.params for layer in layers]
                except ValueError:
                    error_count += 1
        assert error_count
    """)


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["LSTM(4096, 96)", "GRU(4096, 128).quantize('int8')"])
def test_save_and_load_near_address_space_limit_succeed_or_raise_memory_error(layer, saved_path):
    setup = f"import fastlstm; path = {str(saved_path)!r}"
    outcomes = get_outcomes_near_limit(f"{setup}; layer = fastlstm.{layer}", "layer.save(path)")
    assert outcomes - {"MemoryError"} == {"success"}
    assert get_outcomes_near_limit(setup, "fastlstm.load(path)") == {"MemoryError", "success"}
