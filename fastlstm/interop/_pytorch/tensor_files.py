"""Reads the layers in a file of named arrays: safetensors or NumPy's .npz."""

import math
import re
import zipfile

from numpy.lib import format as npy

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.layers.recurrent import Recurrent
from fastlstm._core.saving import file_format
from fastlstm._core.saving.safetensors_io import SafetensorsReader
from fastlstm.interop._assumptions import Assumptions
from fastlstm.interop._limits import MemoryBudget
from fastlstm.interop._pytorch.state_dict import convert_layers
from fastlstm.interop._source import ModelFile
from fastlstm.interop._weights import convert_bfloat16

_WEIGHT_DTYPES = ("F64", "F32", "F16", "BF16", "I64", "I32")


def read_safetensors(
    source: ModelFile, budget: MemoryBudget, assume: Assumptions
) -> dict[str, Recurrent]:
    reader = SafetensorsReader(source.file, source.size)
    if reader.metadata.get("format") == file_format.FORMAT:
        raise ValueError(
            f"The file's metadata has format {file_format.FORMAT!r}, expected a state dict of "
            "another framework. Read it with fastlstm.load."
        )

    def read_weight(key: str) -> Array:
        dtype = reader.entries[key]["dtype"]
        if dtype not in _WEIGHT_DTYPES:
            raise ValueError(
                f"{key!r:.200} has dtype {dtype}, expected one of {', '.join(_WEIGHT_DTYPES)}: "
                "quantized weights are not supported."
            )
        array = reader.read_tensor(key)
        return convert_bfloat16(array) if dtype == "BF16" else array

    # safetensors does not preserve the order of the keys.
    return convert_layers(sorted(reader.entries, key=_make_natural_sort_key), read_weight, assume)


def _make_natural_sort_key(name: str) -> str:
    """Zero-pads each number in `name`, so that "blocks.2" sorts before "blocks.10"."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)


def read_npz(source: ModelFile, budget: MemoryBudget, assume: Assumptions) -> dict[str, Recurrent]:
    with zipfile.ZipFile(source.file) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
        budget.consume_bytes(byte_count, "The decompressed archive")
        member_names = {name.removesuffix(".npy"): name for name in archive.namelist()}
        return convert_layers(
            member_names, lambda key: _read_npy(archive, member_names[key]), assume
        )


def _read_npy(archive: zipfile.ZipFile, name: str) -> Array:
    """Checks the header's shape against the member's size, because NumPy allocates that shape."""
    with archive.open(name) as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        byte_count = archive.getinfo(name).file_size
        min_byte_count = abs(math.prod(shape)) * dtype.itemsize
        if min_byte_count > byte_count:
            raise ValueError(
                f"The file is corrupt: {name!r:.200} has {byte_count} bytes, expected at least "
                f"{min_byte_count} for shape {shape!r:.60} and dtype {dtype!s:.60}."
            )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
