"""How a buffer's steps go into one pickle, with no second copy of them in memory."""

import pickle
from typing import Any, NamedTuple, SupportsIndex

from sb3_dtqn.replay.store import Chunk


class PickledChunk(NamedTuple):
    """Goes from the mapped file to the pickle with no copy, and back one chunk at a time."""

    buffer: Any
    chunk: Chunk

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        wrap = pickle.PickleBuffer if int(protocol) >= 5 else bytearray
        step, offset, rows, frames = self.chunk
        return restore_chunk, (self.buffer, step, offset, wrap(rows), wrap(frames))


def restore_chunk(buffer: Any, step: int, offset: int, rows: bytearray, frames: bytearray) -> None:
    buffer.restore(Chunk(step, offset, rows, frames))
    # The unpickler holds on to all it has read until it is done.
    rows.clear()
    frames.clear()
