"""Safe writing: a crash leaves a file's old version or its new one, and a closed terminal doesn't break printing."""

import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
_PACKAGE = Path(__file__).parent
# A wheel holds the configs inside the package; a checkout holds them beside it.
PACKAGED = _PACKAGE / "hyperparams" if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parent / "hyperparams"


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BufferedWriter]:
    """A file that takes the place of ``path`` only once it is complete and on disk."""
    named, path = Path(path), Path(path).resolve()  # a symlink is kept, and its target is replaced
    if named.exists() and not (named.is_file() or named.is_dir()):  # a pipe or a device can't be replaced
        with open(named, "wb") as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        cause = error.strerror if error.strerror and error.filename in (None, str(partial)) else error
        raise OSError(error.errno, f"Couldn't write {named}: {cause}. Earlier files are as they were") from error
    finally:
        with suppress(OSError):  # an error in the clean-up would hide why the write failed
            partial.unlink()
    _sync_folder(path.parent)


def drop_dead_output() -> None:
    """Redirects stdout and stderr to the null device if their terminal or pipe has closed, so printing can't raise."""
    if sys.platform != "win32":
        streams = select.poll()
        for descriptor in (1, 2):
            streams.register(descriptor, select.POLLOUT)
        for descriptor, events in streams.poll(0):
            if events & (select.POLLERR | select.POLLHUP):
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor)


def _sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut. Windows can't open a folder, and has no need to."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
