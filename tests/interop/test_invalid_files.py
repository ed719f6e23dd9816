"""Files that are corrupt, exceed a limit, contain code, or reference other files."""

import io
import json
import os
import pathlib
import pickle
import shutil
import sys
import zipfile
from functools import partial

import numpy as np
import pytest

from fastlstm import interop
from fastlstm._core.saving.reading import InputFile
from tests.interop import writers
from tests.interop.checks import FIXTURE_DIRECTORY
from tests.support.frameworks import import_or_skip

CELL_WEIGHTS = {"weight_ih": np.ones((6, 3), np.float32), "weight_hh": np.ones((6, 2), np.float32)}
KERNEL_PATH = "model_weights/lstm/lstm/lstm_cell/kernel:0"


def copy_keras_fixture(name, path):
    import_or_skip("h5py")
    return shutil.copy(FIXTURE_DIRECTORY / name, path)


WRITERS = {
    "onnx": partial(writers.write_onnx, CELL_WEIGHTS),
    "h5": partial(copy_keras_fixture, "keras2_time_major.h5"),
    "keras": partial(copy_keras_fixture, "keras2.keras"),
    "npz": partial(writers.write_npz, CELL_WEIGHTS),
    "safetensors": partial(writers.write_safetensors, CELL_WEIGHTS),
    "pt": partial(writers.write_checkpoint, CELL_WEIGHTS),
}


class FileCreatingPayload:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("suffix", WRITERS)
def test_format_is_detected_from_content_and_truncated_file_is_rejected(suffix, tmp_path):
    WRITERS[suffix](tmp_path / f"model.{suffix}")
    path = (tmp_path / f"model.{suffix}").rename(tmp_path / "mödel file.bin")
    assert interop.read_layers(path)
    content = path.read_bytes()
    for size in [0, 3, 20, len(content) // 2, len(content) - 30]:
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=r"Cannot import .*mödel file"):
            interop.read_layers(path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_readers_accept_bytes_and_file_objects(suffix, tmp_path):
    path = tmp_path / f"model.{suffix}"
    WRITERS[suffix](path)
    expected = interop.read_layers(path)
    content = path.read_bytes()
    offset_file = io.BytesIO(b"head" + content)
    offset_file.seek(4)
    with path.open("rb") as file:
        for source in [content, bytearray(content), offset_file, file, bytes(path)]:
            actual = interop.read_layers(source)
            assert list(actual) == list(expected)
            assert all(actual[name].params == expected[name].params for name in expected)
        assert not file.closed
    with pytest.raises(ValueError, match="Cannot import the bytes object"):
        interop.read_layers(content[:-30])
    with path.open() as text, pytest.raises(TypeError, match="opened with 'rb'"):
        interop.read_layers(text)
    if suffix in ("h5", "keras"):
        assert interop.read_model(content).params == interop.read_model(path).params


def test_missing_file_and_invalid_arguments_raise_specific_errors(tmp_path):
    with pytest.raises(FileNotFoundError):
        interop.read_layers(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="assume"):
        interop.read_layers(FIXTURE_DIRECTORY / "keras2.h5", "defaults")
    with pytest.raises(ValueError, match="format is NumPy"):
        interop.read_model(FIXTURE_DIRECTORY / "outputs.npz")
    with pytest.raises(ValueError, match="PyTorch name of a recurrent weight"):
        interop.read_layers(FIXTURE_DIRECTORY / "outputs.npz")


def test_short_bytes_without_signature_are_treated_as_path(tmp_path, monkeypatch):
    import_or_skip("onnx")  # Unrecognized content is parsed as an ONNX model.
    monkeypatch.chdir(tmp_path)
    for read in (interop.read_layers, interop.read_model):
        for name in (b"missing.pt", b"PKG/missing.pt", bytes(tmp_path / "missing.onnx")):
            with pytest.raises(FileNotFoundError):
                read(name)
        for content in (b"", b"a\0b", b"a" * 5000, b"\x08\x07cut", io.BytesIO(b"missing.pt")):
            with pytest.raises(ValueError, match="Cannot import"):
                read(content)


def test_readers_do_not_run_pickled_code(tmp_path):
    torch = import_or_skip("torch")
    payload = FileCreatingPayload(tmp_path / "touched")
    torch.save({"weight_ih": payload}, tmp_path / "model.pt")
    np.savez(tmp_path / "model.npz", weight_ih=np.array([payload]))
    for name, message in [("model.pt", "could run code"), ("model.npz", "allow_pickle")]:
        with pytest.raises(ValueError, match=message):
            interop.read_layers(tmp_path / name)
    for is_archive in (True, False):
        content = {
            "hook": payload,
            **{name: torch.tensor(array) for name, array in CELL_WEIGHTS.items()},
        }
        torch.save(content, tmp_path / "model.pt", _use_new_zipfile_serialization=is_archive)
        assert list(interop.read_layers(tmp_path / "model.pt")) == ["layer"]
    with pytest.raises(ValueError, match="plain pickle"):
        interop.read_layers(pickle.dumps(payload))
    assert not payload.path.exists()


@pytest.mark.parametrize(
    ("member_suffix", "modify", "message"),
    [
        ("data/0", lambda content: content[:-4], "out of bounds for its storage"),
        ("data/0", lambda content: b"", "out of bounds for its storage"),
        ("data.pkl", lambda content: b"\x80\x02}r\xff\xff\xff\x7f.", "memo index"),
    ],
)
def test_checkpoint_with_out_of_bounds_index_is_rejected(member_suffix, modify, message, tmp_path):
    WRITERS["pt"](tmp_path / "model.pt")
    with (
        zipfile.ZipFile(tmp_path / "model.pt") as original,
        zipfile.ZipFile(tmp_path / "changed.pt", "w") as modified,
    ):
        for name in original.namelist():
            content = original.read(name)
            modified.writestr(name, modify(content) if name.endswith(member_suffix) else content)
    with pytest.raises(ValueError, match=message):
        interop.read_layers(tmp_path / "changed.pt")


def test_checkpoint_beyond_depth_or_memory_limit_is_rejected(tmp_path):
    torch = import_or_skip("torch")
    cyclic = {}
    cyclic["self"] = cyclic
    oversized = dict.fromkeys(CELL_WEIGHTS, torch.ones(1, 1).expand(30_000, 30_000))
    for content, message in [(cyclic, "nested"), (oversized, "may expand to")]:
        torch.save(content, tmp_path / "model.pt")
        with pytest.raises(ValueError, match=message):
            interop.read_layers(tmp_path / "model.pt")


def add_external_link(file, other_path):
    file[KERNEL_PATH] = import_or_skip("h5py").ExternalLink(other_path, KERNEL_PATH)


def add_external_storage(file, other_path):
    file.create_dataset(KERNEL_PATH, (3, 8), "f4", external=[(other_path, 0, 96)])


def add_virtual_dataset(file, other_path):
    h5py = import_or_skip("h5py")
    layout = h5py.VirtualLayout((3, 8), "f4")
    layout[:] = h5py.VirtualSource(other_path, KERNEL_PATH, (3, 8))
    file.create_virtual_dataset(KERNEL_PATH, layout)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (add_external_link, "link type ExternalLink"),
        (add_external_storage, "other files"),
        (add_virtual_dataset, "other files"),
        (lambda file, _: file.create_dataset(KERNEL_PATH, (10**6, 10**6), "f4"), "may expand to"),
        (lambda file, _: file.create_dataset(KERNEL_PATH, data=np.ones((3, 8), "i1")), "quantized"),
        (
            lambda file, _: file.create_dataset(KERNEL_PATH, data="text"),
            "floating-point or integer",
        ),
        (lambda file, _: file.create_group("a/" * 100), "nested"),
        (lambda file, _: file.update({"loop": file["/"]}), "twice"),
    ],
)
def test_hdf5_with_external_data_or_beyond_limits_is_rejected(modify, message, tmp_path):
    h5py = import_or_skip("h5py")
    path, other_path = (str(WRITERS["h5"](tmp_path / name)) for name in ("model.h5", "other.h5"))
    with h5py.File(path, "r+") as file:
        del file[KERNEL_PATH]
        modify(file, other_path)
    with pytest.raises(ValueError, match=message):
        interop.read_layers(path)


def test_unknown_keras_option_is_rejected(tmp_path):
    h5py = import_or_skip("h5py")
    path = WRITERS["h5"](tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][-1]["config"]["cell_clip"] = 3
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(ValueError, match="cell_clip=3"):
        interop.read_layers(path)


def test_archive_with_deeply_nested_json_is_rejected(tmp_path):
    import_or_skip("h5py")
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", "[" * 10**6)
    with pytest.raises(ValueError, match="corrupt"):
        interop.read_layers(tmp_path / "model.keras")


@pytest.mark.parametrize("member", ["config.json", "weight_ih.npy", "archive/data.pkl"])
def test_archive_beyond_memory_limit_is_rejected(member, tmp_path):
    if member == "config.json":
        import_or_skip("h5py")
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr(member, "{}")
        archive.getinfo(member).file_size = 2**31 - 1
    with pytest.raises(ValueError, match="may expand to"):
        interop.read_layers(tmp_path / "model")


@pytest.mark.parametrize("suffix", ["pt", "npz", "keras"])
def test_archive_with_crc_mismatch_is_rejected(suffix, tmp_path):
    path = tmp_path / f"model.{suffix}"
    WRITERS[suffix](path)
    (layer, *_) = interop.read_layers(path).values()
    weight_bytes = layer.params["weight_hh_l0"][0, 0].tobytes()
    content = path.read_bytes()
    assert weight_bytes in content
    path.write_bytes(content.replace(weight_bytes, bytes(len(weight_bytes))))
    with pytest.raises(ValueError, match=r"corrupt.*CRC"):
        interop.read_layers(path)


def test_oversized_length_field_raises_value_error_not_memory_error(tmp_path):
    path = tmp_path / "model"
    length = 2**60
    for opcode in (pickle.BINBYTES8, pickle.FRAME):
        path.write_bytes(b"\x80\x04" + opcode + length.to_bytes(8, "little") + b"N.")
        with pytest.raises(ValueError, match="Cannot import"):
            interop.read_layers(path)
    with zipfile.ZipFile(path, "w") as archive, archive.open("weight_ih.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (length,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match="corrupt"):
        interop.read_layers(path)
    entry = {"dtype": "F32", "shape": [length], "data_offsets": [0, 4]}
    header = json.dumps({"weight_ih": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(ValueError, match="'weight_ih' has 4 bytes"):
        interop.read_layers(path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_file_overwritten_during_import_is_rejected(suffix, tmp_path, monkeypatch):
    path = tmp_path / f"model.{suffix}"
    WRITERS[suffix](path)
    content = path.read_bytes()
    original_read = InputFile.read
    os.utime(path, (0, 0))  # The overwrite then changes mtime at any clock resolution.

    def overwrite_and_read(file, *arguments):
        path.write_bytes(content)
        return original_read(file, *arguments)

    monkeypatch.setattr(InputFile, "read", overwrite_and_read)
    with pytest.raises(ValueError, match="modified while it was being read"):
        interop.read_layers(path)


@pytest.mark.parametrize("name", ["keras2.h5", "keras2.keras"])
@pytest.mark.parametrize("read", [interop.read_layers, interop.read_model])
def test_keras_file_without_h5py_raises_import_error(read, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    for module in ("files", "hdf5"):
        monkeypatch.delitem(sys.modules, f"fastlstm.interop._keras.{module}", raising=False)
    with pytest.raises(ImportError, match=r"(?s)h5py.*(interop|3\.14)"):
        read(FIXTURE_DIRECTORY / name)
