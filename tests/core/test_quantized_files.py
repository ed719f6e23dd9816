"""Serialization of quantized layers, and validation of their files."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fastlstm
from fastlstm._core import runtime
from tests.core.fixed_point_problems import ISAS
from tests.support.assertions import (
    assert_allclose,
    assert_array_equal,
    assert_bitwise_equal,
    compute_rms,
)
from tests.support.problems import create_random_layer, make_problem


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_save_pickle_and_copy_are_bitwise_lossless(tmp_path, precision):
    layer = create_random_layer("GRU", 5, 128, 2, bidirectional=True, dtype="float64")
    quantized = layer.quantize(precision)
    problem = make_problem(layer, 4, 3, ["lengths"])
    quantized.save(tmp_path / "small")
    for clone in (
        fastlstm.load(tmp_path / "small"),
        pickle.loads(pickle.dumps(quantized)),
        copy.deepcopy(quantized),
    ):
        assert (repr(clone), clone.dtype) == (repr(quantized), np.float32)
        assert_bitwise_equal(problem.infer(clone), problem.infer(quantized))
    parameter_count = sum(weight.size for weight in layer.params.values())
    assert (tmp_path / "small").stat().st_size < 1.15 * parameter_count * np.dtype(
        precision
    ).itemsize


def test_format_version_1_file_loads():
    quantized = fastlstm.load(Path(__file__).parents[1] / "fixtures" / "format_1_int8.safetensors")
    assert quantized.precisions["weight_ih_l0"] == "int8"
    weight = np.outer([1, -0.5], np.ones(48))
    assert_allclose(quantized.state_dict()["weight_ih_l0"], weight, rtol=1e-6)


def save_modified_file(path, changes):
    """Saves an int16 file without a checksum. `changes` replaces tensors; None removes one."""
    create_random_layer("RNN", 64, 50).quantize("int16").save(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | {"format_version": "1"}
    del metadata["sha256"]
    tensors = load_file(path) | changes
    save_file({name: array for name, array in tensors.items() if array is not None}, path, metadata)
    return path


def test_matrix_is_stored_as_integers_with_row_and_column_scales(tmp_path):
    path = save_modified_file(tmp_path / "small", {})
    tensors = load_file(path)
    weight = create_random_layer("RNN", 64, 50).params["weight_ih_l0"]
    integers, scales, smoothing_scales = (
        tensors[f"weight_ih_l0{suffix}"] for suffix in ("", ".step", ".balance")
    )
    restored = integers * scales[:, None] * smoothing_scales
    assert (integers.dtype, restored.dtype) == (np.int16, np.float32)
    assert compute_rms(restored - weight) < 1e-4 * compute_rms(weight)
    assert_array_equal(fastlstm.load(path).state_dict()["weight_ih_l0"], restored)


def test_full_int16_range_is_accepted_only_without_smoothing_scales(isa, tmp_path):
    matrix = {"weight_ih_l0": 32767 * np.eye(50, 64, dtype=np.int16)}
    with pytest.raises(ValueError, match=r"weight_ih_l0 .* overflow"):
        fastlstm.load(save_modified_file(tmp_path / "small", matrix))
    quantized = fastlstm.load(
        save_modified_file(tmp_path / "small", matrix | {"weight_ih_l0.balance": None})
    )
    layer = fastlstm.RNN(64, 50)
    x = np.eye(64)[None] / 4
    layer.load_state_dict(quantized.state_dict())
    assert_allclose(quantized(x)[0], layer(x)[0], atol=1e-4)


@pytest.mark.parametrize("value", [16383, 32767])
def test_file_that_could_overflow_accumulators_is_rejected(tmp_path, value):
    path = save_modified_file(
        tmp_path / "small", {"weight_ih_l0": np.full((50, 64), value, np.int16)}
    )
    with pytest.raises(ValueError, match=r"weight_ih_l0 .* overflow"):
        fastlstm.load(path)


@pytest.mark.skipif("avx2" not in ISAS, reason="only x86 without VNNI has bounds on int8 weights")
@pytest.mark.parametrize(
    ("row", "runs_in_int8"),
    [
        ({}, True),
        ({0: 126, 16: -126}, True),
        ({0: 127}, False),  # Rows that were quantized without bounds contain 127.
        ({0: 64, 16: 64}, True),
        ({0: 65, 16: 64}, False),  # The pair could saturate.
        (dict.fromkeys(range(8), 63), True),
        (dict.fromkeys(range(8), 64), False),  # The norm of the group exceeds 181.
    ],
)
def test_int8_file_outside_bounds_runs_in_int16_without_vnni(
    monkeypatch, tmp_path, row, runs_in_int8
):
    monkeypatch.setattr(runtime, "isa", "avx2")
    integers = np.eye(50, 64, dtype=np.int8)
    integers[0, list(row)] = list(row.values())
    x = np.random.default_rng(0).standard_normal((1, 9, 64))
    x[0, 0] = integers[0]
    outputs = []
    for dtype in (np.int8, np.int16):
        tensors = {"weight_ih_l0": integers.astype(dtype)}
        tensors["weight_ih_l0.step"] = np.full(50, 1e-3, np.float32)
        tensors["weight_ih_l0.balance"] = np.full(64, 1e-3, np.float32)
        outputs.append(fastlstm.load(save_modified_file(tmp_path / "small", tensors))(x)[0])
    assert np.array_equal(*outputs) != runs_in_int8
    assert_allclose(*outputs, atol=1e-4)
