"""Writing a file so that its old contents are never lost."""

import errno
import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike, contents: bytes) -> None:
    """
    Replace a file in one step: after a kill or a full disk, it holds either the old contents or the new.

    As with ``open``, a symbolic link is followed, a file keeps its mode, and a read-only one is refused.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        target.write_bytes(contents)  # A pipe or a device has no contents to lose, and must not be replaced.
        return
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # Name the user's file, not the temporary one.
    finally:
        temporary.unlink(missing_ok=True)
