"""Files are written atomically: a failed write leaves the existing file unchanged."""

import ctypes
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import fastlstm
from fastlstm import interop
from tests.support.frameworks import import_or_skip
from tests.support.platforms import require_posix

OTHER_USER_ID = 12345
requires_root = pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() != 0, reason="only root can act as another user"
)
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="requires Windows file semantics")


@pytest.fixture(params=["save", "to_onnx"])
def write_file(request):
    layer = fastlstm.GRU(20, 20)
    if request.param == "save":
        return layer.save
    import_or_skip("onnx")
    return lambda path: interop.to_onnx(layer, path)


@pytest.fixture
def existing_path():
    """An existing file outside tmp_path, which other users have no permission to access."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model")
        path.write_bytes(b"old")
        yield path


def assert_file_unchanged(path):
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [path.name]


@require_posix("limit on a process's file sizes")
def test_partial_write_leaves_existing_file_unchanged(write_file, existing_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large: '.*model'$"):
            write_file(existing_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_file_unchanged(existing_path)


def test_overwritten_file_loads(existing_path):
    layer = fastlstm.GRU(2, 3)
    layer.save(existing_path)
    fastlstm.load(existing_path).save(existing_path)
    assert repr(fastlstm.load(existing_path)) == repr(layer)
    assert os.listdir(existing_path.parent) == [existing_path.name]


@windows_only
def test_write_to_open_file_raises_and_leaves_it_unchanged(write_file, existing_path):
    with existing_path.open("rb"), pytest.raises(PermissionError, match=r"model'$"):
        write_file(existing_path)
    assert_file_unchanged(existing_path)


def get_access_control_list(path):
    library = ctypes.windll.advapi32
    descriptor = ctypes.create_string_buffer(4096)
    text = ctypes.c_wchar_p()
    assert library.GetFileSecurityW(str(path), 4, descriptor, 4096, ctypes.byref(ctypes.c_ulong()))
    to_text = library.ConvertSecurityDescriptorToStringSecurityDescriptorW
    assert to_text(descriptor, 1, 4, ctypes.byref(text), None)
    return text.value.partition("(")[2]


@windows_only
def test_access_control_list_is_preserved(write_file, existing_path):
    library = ctypes.windll.advapi32
    descriptor = ctypes.c_void_p()
    inherited_acl = get_access_control_list(existing_path)
    world_writable_acl = "D:P(A;;FA;;;WD)"
    from_text = library.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert from_text(world_writable_acl, 1, ctypes.byref(descriptor), None)
    assert library.SetFileSecurityW(str(existing_path), 4, descriptor)
    explicit_acl = get_access_control_list(existing_path)
    write_file(existing_path)
    assert get_access_control_list(existing_path) == explicit_acl != inherited_acl


def test_read_only_file_is_rejected(write_file, existing_path):
    existing_path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only: '.*model'$"):
        write_file(existing_path)
    assert_file_unchanged(existing_path)


@requires_root
def test_write_as_root_preserves_owner(write_file, existing_path):
    os.chown(existing_path, OTHER_USER_ID, OTHER_USER_ID)
    existing_path.chmod(0o600)
    write_file(existing_path)
    file_status = existing_path.stat()
    assert (file_status.st_uid, file_status.st_gid, file_status.st_mode & 0o777) == (
        OTHER_USER_ID,
        OTHER_USER_ID,
        0o600,
    )
    assert file_status.st_size > 1000


@requires_root
def test_write_that_would_change_owner_is_rejected(write_file, existing_path):
    write_file(existing_path)  # Triggers the lazy imports before the user ID changes.
    existing_path.write_bytes(b"old")
    existing_path.parent.chmod(0o777)
    existing_path.chmod(0o666)
    os.seteuid(OTHER_USER_ID)
    try:
        with pytest.raises(PermissionError, match="change its owner"):
            write_file(existing_path)
    finally:
        os.seteuid(0)
    assert_file_unchanged(existing_path)


@require_posix("permission bits or unprivileged symbolic links")
def test_mode_and_symlink_are_preserved_and_mtime_is_updated(write_file, existing_path):
    existing_path.chmod(0o640)
    os.utime(existing_path, (0, 0))
    link = existing_path.with_name("link")
    link.symlink_to(existing_path)
    write_file(link)
    file_status = existing_path.stat()
    assert link.is_symlink()
    assert (file_status.st_mode & 0o777, file_status.st_size > 1000, file_status.st_mtime > 0) == (
        0o640,
        True,
        True,
    )


def test_missing_directory_is_named_in_error(write_file, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"directory does not exist: '.*absent.+layer'$"):
        write_file(tmp_path / "absent" / "layer")


def test_directory_is_not_replaced(write_file, tmp_path):
    for path in (tmp_path, f"{tmp_path}/new/", f"{tmp_path}{os.sep}new{os.sep}"):
        with pytest.raises(ValueError, match="regular file"):
            write_file(path)


@require_posix("FIFOs")
def test_fifo_is_not_replaced(write_file, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        write_file(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
