"""Storage: the last ``capacity`` steps of several environments, each frame kept once."""

from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zstandard
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_dtqn.checks import check_memory
from sb3_dtqn.replay.segment import Segment
from sb3_dtqn.spaces import ListSpace, stack_axis

Observations = dict[str, np.ndarray]
Stack = tuple[list[bytes], list[tuple[int, int]]]  # an observation's frames, and where each starts and ends

_LEVEL = -1  # of zstd: a sixth larger than level 1 on Atari, and a quarter faster to read
_INLINE_BYTES = 512  # up to this size an observation is cheaper kept whole in its row than compressed
_SEGMENTS = 32  # a full store holds at most one segment's worth of evicted steps


class Layout:
    """How one observation, or one key of a Dict, is cut into frames."""

    def __init__(self, space: spaces.Space) -> None:
        shape = get_obs_shape(space)
        if isinstance(shape, dict):
            raise ValueError("SequentialReplayBuffer, like SB3, takes no Dict inside a Dict: flatten the inner one")
        self.shape, self.dtype = shape, np.dtype(space.dtype)
        self.nbytes = prod(shape) * self.dtype.itemsize
        self.inline = self.nbytes <= _INLINE_BYTES
        self.is_list = isinstance(space, ListSpace)
        self.axis = 0 if self.is_list else stack_axis(shape)  # a wrong guess only costs space
        self.order = (self.axis, *(axis for axis in range(len(shape)) if axis != self.axis))
        splits = not self.inline and self.nbytes // shape[self.axis] >= _INLINE_BYTES // 2
        splits = splits and not self.is_list
        self.n_frames = shape[self.axis] if splits else 1

    @property
    def column(self) -> tuple[np.dtype, tuple[int, ...]]:
        """What a row holds: the observation itself, or each frame's start and end in its segment."""
        return (self.dtype, self.shape) if self.inline else (np.dtype("<u4"), (self.n_frames, 2))

    def split(self, observation: np.ndarray) -> list[bytes]:
        if self.is_list:  # its padding isn't stored
            return [observation[: np.flatnonzero(observation[:, -1]).max(initial=0) + 1].tobytes()]
        frames = observation.transpose(self.order)
        return [frame.tobytes() for frame in frames] if self.n_frames > 1 else [frames.tobytes()]

    def join(self, frames: np.ndarray) -> np.ndarray:
        moved = (self.shape[axis] for axis in self.order)
        return np.moveaxis(frames.view(self.dtype).reshape(-1, *moved), 1, self.axis + 1)


class Chunk(NamedTuple):
    """Consecutive steps within one segment, and the frame bytes that were written with them."""

    first_step: int
    offset: int  # of the frames, within the segment
    rows: bytes | bytearray | memoryview
    frames: bytes | bytearray | memoryview


class StepStore:
    """A ring of small rows in memory, which point at compressed frames in segments on disk.

    Steps are numbered from 0 and never renumbered; step ``n`` holds one transition for each environment.
    Its frames lie in segment ``n // segment_steps`` and nowhere else, so old segments can simply be deleted.

    :param extras: further columns, as the fields of a NumPy dtype
    """

    length = 1  # the steps that one observation spans; the oldest transition needs its earlier ones kept too

    def __init__(
        self,
        capacity: int,
        n_envs: int,
        observation_spaces: dict[str, spaces.Space],
        action: tuple[np.dtype, tuple[int, ...]],
        folder: Path | None,
        extras: Sequence[tuple] = (),
    ) -> None:
        self.capacity, self.n_envs, self.folder = capacity + self.length - 1, n_envs, folder
        self.layouts = {key: Layout(space) for key, space in observation_spaces.items()}
        flags = [(name, "?") for name in ("terminal", "done", "follows")]
        columns: list[tuple] = [("action", *action), ("reward", "<f4"), *flags, *extras]
        columns += [
            (f"{side}/{key}", *layout.column) for key, layout in self.layouts.items() for side in ("obs", "next")
        ]
        check_memory(f"buffer_size={capacity * n_envs}", self.capacity * (n_envs * np.dtype(columns).itemsize + 4))
        self.rows = np.zeros((self.capacity, n_envs), columns)
        self.columns = {name: self.rows[name] for name, *_ in columns}

        # Offsets have 32 bits, so a segment must stay under 4 GB even if nothing compresses or repeats.
        worst_step = 2 * n_envs * sum(2 * layout.nbytes for layout in self.layouts.values())
        self.segment_steps = max(min(-(-self.capacity // _SEGMENTS), 2**32 // worst_step), 1)
        self.on_disk = not all(layout.inline for layout in self.layouts.values())
        self.segments: dict[int, Segment] = {}
        self.compressor = zstandard.ZstdCompressor(level=_LEVEL)

        self.end = 0  # the number of the next step
        self.written = np.zeros(self.capacity, "<u4")  # the size of each step's segment after that step
        self.recent: dict[str, list[Stack]] = {}  # the last step's next observations, by key and environment
        self.last_next: Observations = {}

    @property
    def start(self) -> int:
        """The number of the oldest step held."""
        return max(self.end - self.capacity, 0)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.written.nbytes + sum(len(segment.data) for segment in self.segments.values())

    def append(self, obs: Observations, next_obs: Observations, **values: np.ndarray) -> None:
        """Adds one step. ``values`` are its action, reward, terminal, done and extras."""
        row = np.zeros(self.n_envs, self.rows.dtype)  # filled separately, so that a full disk leaves the ring intact
        for name, value in values.items():
            row[name] = value
        obs, next_obs = self._conform(obs), self._conform(next_obs)
        row["follows"] = self._follows(obs)

        recent: dict[str, list[Stack]] = {}
        for key, layout in self.layouts.items():
            if layout.inline:
                row[f"obs/{key}"], row[f"next/{key}"] = obs[key], next_obs[key]
                continue
            known = self.recent.get(key) if self.end % self.segment_steps else None
            before = [
                known[env] if known and follows else self._write(layout.split(obs[key][env]), ([], []))
                for env, follows in enumerate(row["follows"].tolist())
            ]
            recent[key] = [self._write(layout.split(new), old) for new, old in zip(next_obs[key], before, strict=True)]
            row[f"obs/{key}"], row[f"next/{key}"] = ([spans for _, spans in side] for side in (before, recent[key]))
        self.recent, self.last_next = recent, next_obs
        self._commit(row[None], self._segment(self.end).size if self.on_disk else 0)

    def _conform(self, observations: Observations) -> Observations:
        return {
            key: np.array(observations[key], layout.dtype).reshape(self.n_envs, *layout.shape)
            for key, layout in self.layouts.items()
        }

    def _follows(self, obs: Observations) -> np.ndarray:
        """Whether each environment is still in the last step's episode.

        A manual reset or a resume sets no done flag, so the observation must also equal the last step's next one.
        """
        if not self.end:
            return np.zeros(self.n_envs, bool)
        follows = ~self.columns["done"][(self.end - 1) % self.capacity]
        steps, envs = np.full(self.n_envs, self.end - 1), np.arange(self.n_envs)
        last_next = self.last_next or self.read(("next", steps, envs))[0]
        for key, array in obs.items():
            follows &= (array == last_next[key]).all(axis=tuple(range(1, array.ndim)))
        return follows

    def _write(self, frames: list[bytes], earlier: Stack) -> Stack:
        """Writes a stack's frames. One whose bytes are already in this stack or in ``earlier`` reuses that copy."""
        seen, spans = list(earlier[0]), list(earlier[1])
        for frame in frames:
            if frame in seen:  # comparing bytes is far quicker than hashing them
                spans.append(spans[seen.index(frame)])
            else:
                segment = self._segment(self.end)
                spans.append((segment.append(self.compressor.compress(frame)), segment.size))
            seen.append(frame)
        return frames, spans[-len(frames) :]

    def _segment(self, step: int) -> Segment:
        number = step // self.segment_steps
        if number not in self.segments:
            self.segments[number] = Segment(self.folder)
        return self.segments[number]

    def _commit(self, rows: np.ndarray, written: int | np.ndarray) -> None:
        slots = np.arange(self.end, self.end + len(rows)) % self.capacity
        self.rows[slots], self.written[slots] = rows, written
        self.end += len(rows)
        for number in [number for number in self.segments if number < self.start // self.segment_steps]:
            del self.segments[number]

    def get(self, column: str, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return self.columns[column][steps % self.capacity, envs]

    def observations(
        self, first: np.ndarray, last: np.ndarray, envs: np.ndarray, cut_lists: bool = False
    ) -> list[Observations]:
        """The observations of the ``first`` steps and the next observations of the ``last``, each (len(envs), ...)."""
        return self.read(("obs", first, envs), ("next", last, envs), cut_lists=cut_lists)

    def read(self, *requests: tuple[str, np.ndarray, np.ndarray], cut_lists: bool = False) -> list[Observations]:
        """Reads observations for each request (side, steps, environments), where side is ``"obs"`` or ``"next"``."""
        results: list[Observations] = [{} for _ in requests]
        segments = np.concatenate([steps for _, steps, _ in requests], dtype=np.int64) // self.segment_steps
        for key, layout in self.layouts.items():
            parts = [self.get(f"{side}/{key}", steps, envs) for side, steps, envs in requests]
            if not layout.inline:
                spans = np.concatenate(parts)
                if layout.is_list:
                    stacks = self._lists(segments, spans[:, 0], layout, cut_lists)
                else:
                    stacks = layout.join(self._frames(segments.repeat(layout.n_frames), spans, layout))
                parts = np.split(stacks, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
            for result, part in zip(results, parts, strict=True):
                result[key] = part
        return results

    def _lists(self, segments: np.ndarray, spans: np.ndarray, layout: Layout, cut: bool) -> np.ndarray:
        """Decompresses and pads lists to (lists, rows, columns). With ``cut``, they are padded only to the longest."""
        decompress = zstandard.ZstdDecompressor().decompress
        places = zip(segments.tolist(), spans.tolist(), strict=True)
        lists = [decompress(self.segments[number].data[start:end]) for number, (start, end) in places]
        size = max(map(len, lists), default=layout.nbytes) if cut else layout.nbytes
        padded = bytearray().join(each.ljust(size, b"\0") for each in lists)
        return np.frombuffer(padded, layout.dtype).reshape(-1, size * layout.shape[0] // layout.nbytes, layout.shape[1])

    def _frames(self, segments: np.ndarray, spans: np.ndarray, layout: Layout) -> np.ndarray:
        """Decompresses frames to (frames, bytes). A frame that overlapping stacks share is decompressed only once."""
        spans = spans.reshape(-1, 2)
        _, distinct, repeats = np.unique((segments << 32) + spans[:, 0], return_index=True, return_inverse=True)
        # With few repeats, decompressing them twice is cheaper than copying every frame into place.
        if few_repeats := len(distinct) > 0.9 * len(spans):
            distinct = np.arange(len(spans))
        places = zip(segments[distinct].tolist(), spans[distinct].tolist(), strict=True)
        compressed = b"".join([self.segments[number].data[start:end] for number, (start, end) in places])
        frames = np.empty((len(distinct), layout.nbytes // layout.n_frames), np.uint8)
        # Each read has its own decompressor, since threads that shared one would corrupt each other's frames.
        zstandard.ZstdDecompressor().stream_reader(compressed, read_across_frames=True).readinto(frames)
        return frames if few_repeats else frames.take(repeats, axis=0)

    def chunks(self, since: int = 0) -> Iterator[Chunk]:
        """Yields views of the steps that a copy of this store lacks, oldest first.

        :param since: 0 for every step, or the value that ``end`` had when the copy was made
        """
        step = max(since, self.start)
        while step < self.end:
            # A chunk stops at the end of its segment and of the ring.
            stop = min(self.end, *((step // period + 1) * period for period in (self.segment_steps, self.capacity)))
            rows = self.rows[step % self.capacity :][: stop - step]
            # The oldest step may share frames with evicted ones, so its chunk includes the start of its segment.
            from_head = step == self.start or step % self.segment_steps == 0
            offset = 0 if from_head else int(self.written[(step - 1) % self.capacity])
            data = self._segment(step).data if self.on_disk else memoryview(bytearray())
            frames = data[offset : self.written[(stop - 1) % self.capacity]]
            yield Chunk(step, offset, rows.reshape(-1).view(np.uint8).data, frames)
            step = stop

    def extend(self, chunk: Chunk) -> None:
        """Adds a chunk of a store with the same settings."""
        rows = np.frombuffer(chunk.rows, self.rows.dtype).reshape(-1, self.n_envs)
        self.end, self.recent, self.last_next = chunk.first_step, {}, {}
        written = 0
        if self.on_disk:
            segment = self._segment(chunk.first_step)
            segment.size = chunk.offset
            segment.append(chunk.frames)
            written = segment.size
        self._commit(rows, written)
