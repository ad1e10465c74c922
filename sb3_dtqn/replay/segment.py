"""Bytes on disk: an append-only, memory-mapped scratch file."""

import mmap
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":  # Windows deletes a dead process's temporary files itself
    import fcntl

_MIN_GROWTH, _MAX_GROWTH = 1 << 16, 1 << 20
_PREFIX, _SUFFIX = "sb3_dtqn-", ".frames"


class Segment:
    """A scratch file that grows at its end, and is deleted with this object.

    :param folder: where the file goes, under a fresh name. With ``None`` it is a nameless file in the
        system's temporary folder, which not even ``kill -9`` leaves behind.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(folder)
        create = tempfile.TemporaryFile if folder is None else tempfile.NamedTemporaryFile
        self.file: IO[bytes] = create(buffering=0, dir=folder, prefix=_PREFIX, suffix=_SUFFIX)
        if folder is not None and sys.platform != "win32":
            with suppress(OSError):  # on a file system without locks, `_remove_abandoned` deletes nothing either
                fcntl.flock(self.file, fcntl.LOCK_EX)
        weakref.finalize(self, _close, self.file)
        self.size = 0
        self.data = memoryview(bytearray())  # the whole file; only the first ``size`` bytes are in use

    def append(self, blob: bytes | bytearray | memoryview) -> int:
        """Appends the blob, and returns the offset at which it was written."""
        start, end = self.size, self.size + len(blob)
        if end > len(self.data):
            self._grow(end + min(max(end, _MIN_GROWTH), _MAX_GROWTH))
        self.data[start:end] = blob
        self.size = end
        return start

    def _grow(self, length: int) -> None:
        # Writing zeros reserves the disk space. With a sparse file, a full disk would show only later, as a SIGBUS.
        try:
            while (missing := length - self.file.tell()) > 0:
                self.file.write(bytes(min(missing, _MAX_GROWTH)))
        except OSError as error:
            raise OSError(
                error.errno,
                f"The replay buffer can't grow in {self.folder or tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or choose another disk with TMPDIR or replay_buffer_kwargs=dict(folder=...)",
            ) from error
        self.data = memoryview(mmap.mmap(self.file.fileno(), length))


def _remove_abandoned(folder: Path) -> None:
    """Deletes the segments of killed processes, which are those that nobody holds a lock on."""
    if sys.platform != "win32":
        for path in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
            with suppress(OSError), open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _close(file: IO[bytes]) -> None:
    with suppress(FileNotFoundError):  # the user may have removed the folder already
        file.close()
