"""Bytes on disk: an append-only, memory-mapped scratch file."""

import mmap
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

_MIN_GROWTH, _MAX_GROWTH = 1 << 16, 1 << 20


class Segment:
    """Grows at its end and is deleted with this object.

    :param folder: where the file goes, under a fresh name. With ``None`` it is a nameless file in the
        system's temporary folder, which not even ``kill -9`` leaves behind.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        create = tempfile.TemporaryFile if folder is None else tempfile.NamedTemporaryFile
        self.file: IO[bytes] = create(buffering=0, dir=folder, suffix=".frames")
        weakref.finalize(self, _close, self.file)
        self.size = 0
        self.data = memoryview(bytearray())  # the whole file; only the first ``size`` bytes are in use

    def append(self, blob: bytes | bytearray | memoryview) -> int:
        """Returns the offset that the blob was written at."""
        start, end = self.size, self.size + len(blob)
        if end > len(self.data):
            self._grow(end + min(max(end, _MIN_GROWTH), _MAX_GROWTH))
        self.data[start:end] = blob
        self.size = end
        return start

    def _grow(self, length: int) -> None:
        # Real writes claim the space. In a sparse file, a full disk would show only as a SIGBUS later.
        try:
            while (missing := length - self.file.tell()) > 0:
                self.file.write(bytes(min(missing, _MAX_GROWTH)))
        except OSError as error:
            raise OSError(
                error.errno,
                f"The replay buffer can't grow in {self.folder or tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or choose another disk with replay_buffer_kwargs=dict(folder=...)",
            ) from error
        self.data = memoryview(mmap.mmap(self.file.fileno(), length))


def _close(file: IO[bytes]) -> None:
    with suppress(FileNotFoundError):  # the user may have removed the folder already
        file.close()
