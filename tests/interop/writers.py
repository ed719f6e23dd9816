"""Writes a GRU cell's state dict in the file formats that fastlstm.interop reads."""

import numpy as np
import safetensors.numpy

from fastlstm import interop
from tests.support.frameworks import import_or_skip


def write_checkpoint(arrays, path):
    torch = import_or_skip("torch")
    torch.save({name: torch.tensor(array) for name, array in arrays.items()}, path)


def write_npz(arrays, path):
    np.savez(path, **arrays)


def write_compressed_npz(arrays, path):
    np.savez_compressed(path, **arrays)


def write_onnx(arrays, path):
    import_or_skip("onnx")
    interop.to_onnx(interop.from_state_dict(arrays), path)


def write_safetensors(arrays, path):
    safetensors.numpy.save_file(arrays, path)
