"""Detects the format of a model file from its content."""

import zipfile
from enum import StrEnum
from typing import IO

_SIGNATURE_BYTES = 16
_ZIP_SIGNATURE = b"PK\x03\x04"


class FileFormat(StrEnum):
    """The values are the names in error messages."""

    HDF5 = "HDF5"
    KERAS = "Keras"
    NUMPY = "NumPy"
    ONNX = "ONNX"
    PYTORCH = "PyTorch"
    SAFETENSORS = "safetensors"


def detect_format(file: IO[bytes]) -> FileFormat:
    header = file.read(_SIGNATURE_BYTES)
    file_format = _match_signature(header)
    if file_format is None and header.startswith(_ZIP_SIGNATURE):
        file_format = _detect_archive_format(file)
    if file_format is None:
        raise ValueError(
            f"The file starts with {header!r}, expected an .onnx, .keras, .h5, .safetensors, .npz "
            "or .pt file."
        )
    return file_format


def has_known_signature(content: bytes) -> bool:
    return content.startswith(_ZIP_SIGNATURE) or _match_signature(content) is not None


def _match_signature(header: bytes) -> FileFormat | None:
    if header.startswith(b"\x89HDF"):
        return FileFormat.HDF5
    if header[4:9] == b"\0\0\0\0{":  # The upper 4 bytes of the header length, then the JSON header
        return FileFormat.SAFETENSORS
    if header.startswith(b"\x80"):  # A pickle, which torch.save wrote before PyTorch 1.6
        return FileFormat.PYTORCH
    if header.startswith(b"\x08"):  # The protobuf tag of ModelProto's first field, ir_version
        return FileFormat.ONNX
    return None


def _detect_archive_format(file: IO[bytes]) -> FileFormat | None:
    with zipfile.ZipFile(file) as archive:
        member_names = archive.namelist()
    if "config.json" in member_names:
        return FileFormat.KERAS
    if any(name.endswith("/constants.pkl") for name in member_names):
        raise ValueError(
            "The file is a TorchScript archive, which contains code, expected a state dict. Save "
            "model.state_dict() instead."
        )
    if any(name.endswith("/data.pkl") for name in member_names):
        return FileFormat.PYTORCH
    if any(name.endswith(".npy") for name in member_names):
        return FileFormat.NUMPY
    return None
