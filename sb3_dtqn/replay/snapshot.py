"""Pickles a buffer's steps without making a second copy of them in memory."""

import pickle
from typing import Any, NamedTuple, SupportsIndex

from sb3_dtqn.replay.store import Chunk


class PickledChunk(NamedTuple):
    """A chunk that is pickled straight from the mapped file, and that restores itself to its buffer when unpickled."""

    buffer: Any
    chunk: Chunk

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        wrap = pickle.PickleBuffer if int(protocol) >= 5 else bytearray
        step, offset, rows, frames = self.chunk
        return restore_chunk, (self.buffer, step, offset, wrap(rows), wrap(frames))


def restore_chunk(buffer: Any, step: int, offset: int, rows: bytearray, frames: bytearray) -> None:
    buffer.restore(Chunk(step, offset, rows, frames))
    # The unpickler keeps everything that it has read until it is done, so the bytes are freed here.
    rows.clear()
    frames.clear()
