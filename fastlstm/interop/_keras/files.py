"""Opens Keras's three file formats: .keras, .weights.h5 and the legacy .h5."""

import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from fastlstm.interop._keras.hdf5 import Hdf5Index, open_file
from fastlstm.interop._keras.layer import KerasLayer
from fastlstm.interop._keras.layout import Hdf5Layout
from fastlstm.interop._keras.legacy_layout import read_legacy_model
from fastlstm.interop._limits import MemoryBudget


@contextmanager
def open_archive(source: IO[bytes], budget: MemoryBudget) -> Iterator[KerasLayer]:
    with zipfile.ZipFile(source) as archive:

        def read_member(name: str) -> bytes:
            if name not in archive.namelist():
                raise ValueError(
                    f"The archive has the members {archive.namelist()!r:.200}, expected {name} "
                    "among them. Save the model with model.save, without shards."
                )
            budget.consume_bytes(archive.getinfo(name).file_size, name)
            with archive.open(name) as member:
                return member.read(archive.getinfo(name).file_size)

        serialized = json.loads(read_member("config.json"))
        version = json.loads(read_member("metadata.json")).get("keras_version")
        weights_file = io.BytesIO(read_member("model.weights.h5"))
    with open_file(weights_file) as file:
        yield Hdf5Layout(Hdf5Index(file, budget), version).read_layer(serialized, "")


@contextmanager
def open_hdf5(source: IO[bytes], budget: MemoryBudget) -> Iterator[KerasLayer]:
    with open_file(source) as file:
        index = Hdf5Index(file, budget)
        root = "model_weights" if "model_weights" in index.groups else ""
        if index.get_string_list(root, "layer_names"):
            yield read_legacy_model(index, root)
        else:
            weights = Hdf5Layout(index, None).collect_weights("")
            yield KerasLayer("", "", config=None, weights=weights, version=None)
