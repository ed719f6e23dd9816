"""`read_layers` and `read_model`, which dispatch a file to the reader of its format."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from fastlstm import nn
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm.interop._assumptions import Assumptions, convert_named_layers, validate_assume
from fastlstm.interop._file_formats import FileFormat, detect_format
from fastlstm.interop._keras.chain import convert_chain
from fastlstm.interop._keras.convert import convert_recurrent
from fastlstm.interop._keras.layer import KerasLayer, find_recurrent_layers
from fastlstm.interop._keras.recurrent import KerasRecurrent
from fastlstm.interop._limits import MemoryBudget
from fastlstm.interop._pytorch import tensor_files
from fastlstm.interop._pytorch.checkpoints import read_checkpoint
from fastlstm.interop._source import ModelFile, ModelSource, open_model_file

_STATE_DICT_READERS = {
    FileFormat.SAFETENSORS: tensor_files.read_safetensors,
    FileFormat.NUMPY: tensor_files.read_npz,
    FileFormat.PYTORCH: read_checkpoint,
}


def read_layers(
    path: ModelSource, assume: Assumptions = None
) -> dict[str, Recurrent] | dict[str, KerasRecurrent]:
    """Returns a file's recurrent layers by name, in the model's order. Runs no code from the file.

    Reads .onnx, .keras, .weights.h5, legacy .h5, .safetensors, .npz and .pt files. Raises
    ValueError if a layer cannot reproduce the outputs of its source.

    Args:
        path: The file: its path, its bytes, an open binary file, or an ONNX ModelProto. The format
            is detected from the content, not from the file name.
        assume: Options that the file does not store, such as {"batch_first": True} for a state dict
            or an ONNX node, which are otherwise time-major. The error names any required keys.
            A dict under a layer's name applies only to that layer, and there {"skip": True}
            omits the layer.
    """
    with _open_for_import(path, assume) as (source, file_format, budget):
        if file_format in _STATE_DICT_READERS:
            return _STATE_DICT_READERS[file_format](source, budget, assume)
        if file_format is FileFormat.ONNX:
            from fastlstm.interop._onnx.read import read_onnx

            return read_onnx(source, budget, assume)
        with _open_keras_model(source, file_format, budget) as model:
            if not (keras_layers := list(find_recurrent_layers(model))):
                raise ValueError(
                    "The file contains 0 recurrent layers of Keras 2 or 3, expected at least 1."
                )
            return convert_named_layers(keras_layers, convert_recurrent, assume, allow_skip=True)


def read_model(path: ModelSource, assume: Assumptions = None) -> nn.Sequential:
    """Returns the Keras model in a .keras or legacy .h5 file, if its layers form one chain.

    Supports recurrent, Dense, Embedding, Dropout, Activation and Masking layers. Any other layer
    raises ValueError. The result can be saved, and loaded where only fastlstm is installed.
    """
    with _open_for_import(path, assume) as (source, file_format, budget):
        if file_format not in (FileFormat.KERAS, FileFormat.HDF5):
            raise ValueError(
                f"The file format is {file_format}, expected Keras or HDF5. Use read_layers."
            )
        with _open_keras_model(source, file_format, budget) as model:
            return convert_chain(model, assume)


def _open_keras_model(
    source: ModelFile, file_format: FileFormat, budget: MemoryBudget
) -> AbstractContextManager[KerasLayer]:
    from fastlstm.interop._keras.files import open_archive, open_hdf5

    if file_format is FileFormat.KERAS:
        return open_archive(source.file, budget)
    return open_hdf5(source.file, budget)


@contextmanager
def _open_for_import(
    path: ModelSource, assume: Assumptions
) -> Iterator[tuple[ModelFile, FileFormat, MemoryBudget]]:
    """Opens `path`. Converts parsing errors in the `with` body to a ValueError that names it."""
    validate_assume(assume)
    with open_model_file(path) as source:
        try:
            file_format = detect_format(source.file)
            source.file.seek(0)
            yield source, file_format, MemoryBudget(source.size)
        except ImportError, MemoryError:
            raise
        except ValueError as error:
            raise ValueError(f"Cannot import {source.label}. {error}") from error
        except Exception as error:  # Each format's library raises its own exception types.
            message = f"Cannot import {source.label}. The file is corrupt ({error!r:.300})."
            raise ValueError(message) from error
