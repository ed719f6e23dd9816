"""Near an address-space limit, importing and exporting succeed or raise MemoryError."""

import numpy as np
import pytest

from tests.interop import writers
from tests.support.address_space import get_outcomes_near_limit
from tests.support.frameworks import import_or_skip

pytestmark = pytest.mark.slow

WEIGHTS = {"weight_ih": np.ones((384, 4096), "f4"), "weight_hh": np.ones((384, 128), "f4")}
KERAS_DEFAULTS = {"activation": "tanh", "recurrent_activation": "sigmoid", "go_backwards": False}


def write_hdf5(weights, path):
    arrays = [weights["weight_ih"].T, weights["weight_hh"].T, np.ones((2, 384), "f4")]
    with import_or_skip("h5py").File(path, "w") as file:
        for index, array in enumerate(arrays):
            name = f"layers/gru/cell/vars/{index}"
            file.create_dataset(name, data=array, compression="gzip", chunks=array.shape)


@pytest.mark.parametrize(
    ("suffix", "write_file", "module"),
    [
        ("safetensors", writers.write_safetensors, "numpy"),
        ("npz", writers.write_compressed_npz, "numpy"),
        ("pt", writers.write_checkpoint, "numpy"),
        ("h5", write_hdf5, "h5py"),
        ("onnx", writers.write_onnx, "onnx.inliner"),
    ],
)
def test_read_layers_raises_memory_error(suffix, write_file, module, tmp_path):
    path = tmp_path / f"model.{suffix}"
    write_file(WEIGHTS, path)
    assume = KERAS_DEFAULTS if suffix == "h5" else None
    outcomes = get_outcomes_near_limit(
        f"import {module}; from fastlstm import interop",
        f"interop.read_layers({str(path)!r}, {assume})",
    )
    assert outcomes == {"MemoryError", "success"}


def test_to_onnx_raises_memory_error(tmp_path):
    import_or_skip("onnx")
    outcomes = get_outcomes_near_limit(
        "import onnx, fastlstm.interop; layer = fastlstm.GRU(4096, 128)",
        f"fastlstm.interop.to_onnx(layer, {str(tmp_path / 'model.onnx')!r})",
    )
    assert outcomes == {"MemoryError", "success"}
