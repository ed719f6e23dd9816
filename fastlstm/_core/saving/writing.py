"""Atomic file replacement, through which fastlstm writes every file."""

import errno
import os
import stat
import sys
from collections.abc import Buffer
from contextlib import suppress

Path = str | os.PathLike[str]

_ANY_WRITE_PERMISSION = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def write_file(path: Path, *buffers: Buffer) -> None:
    """Replaces `path` only after the new content is synced, and preserves its owner and mode."""
    name = os.fsdecode(path)
    target_path = os.path.realpath(name)
    directory = os.path.dirname(target_path)
    is_special_file = os.path.exists(target_path) and not os.path.isfile(target_path)
    if not os.path.basename(name) or is_special_file:
        raise ValueError(f"path is {name!r}, expected the path of a regular file.")
    if not os.path.isdir(directory):
        raise FileNotFoundError(errno.ENOENT, "The parent directory does not exist", name)
    # The name has a fixed length, because the target's name may already have the max length.
    temporary_path = os.path.join(directory, f".fastlstm-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary_path, "xb") as file:
            if os.path.exists(target_path):
                _copy_owner_and_mode(target_path, temporary_path)
            file.writelines(buffers)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
    except OSError as error:
        # The error names the user's path, not the temporary one.
        raise OSError(error.errno, error.strerror, name) from None
    finally:
        with suppress(OSError):
            os.remove(temporary_path)


def _copy_owner_and_mode(source_path: str, destination_path: str) -> None:
    """Also checks that the source is writable, since a rename checks only the directory."""
    import shutil

    source_stat = os.stat(source_path)
    destination_stat = os.stat(destination_path)
    source_owner = (source_stat.st_uid, source_stat.st_gid)
    if not (source_stat.st_mode & _ANY_WRITE_PERMISSION and os.access(source_path, os.W_OK)):
        raise PermissionError(errno.EACCES, "The file is read-only")
    if sys.platform == "win32":
        _copy_dacl(source_path, destination_path)
    elif source_owner != (destination_stat.st_uid, destination_stat.st_gid):
        try:
            os.chown(destination_path, *source_owner)
        except PermissionError:
            reason = "Replacing the file would change its owner. Remove it, or choose another name"
            raise PermissionError(errno.EPERM, reason) from None
    shutil.copystat(source_path, destination_path)


if sys.platform == "win32":

    def _copy_dacl(source_path: str, destination_path: str) -> None:
        """A new file inherits its directory's access control list, which may be more permissive."""
        import ctypes

        advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
        dacl_flag = 4  # DACL_SECURITY_INFORMATION

        def read_dacl(path: str) -> bytes:
            """Returns no bytes on a file system without access control lists."""
            size = ctypes.c_ulong()
            advapi32.GetFileSecurityW(path, dacl_flag, None, 0, ctypes.byref(size))
            descriptor = ctypes.create_string_buffer(size.value)
            advapi32.GetFileSecurityW(path, dacl_flag, descriptor, size, ctypes.byref(size))
            return descriptor.raw

        # Network shares often reject setting a DACL, even an unchanged one.
        source_dacl = read_dacl(source_path)
        if (
            source_dacl
            and source_dacl != read_dacl(destination_path)
            and not advapi32.SetFileSecurityW(destination_path, dacl_flag, source_dacl)
        ):
            raise ctypes.WinError(ctypes.get_last_error())
