"""Classifies observation spaces and works out what their axes mean. No other module makes these decisions."""

from collections.abc import Collection, Iterator
from functools import reduce
from math import prod
from operator import getitem
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate
from stable_baselines3.common.preprocessing import is_image_space

from sb3_dtqn.checks import check_limit

# The keys of a HistoryWrapper window. Each holds (context_length, ...), with padding first and the newest step last.
VECTOR, IMAGE, ACTION, REWARD, MASK = "vector", "image_", "previous_action", "previous_reward", "history_mask"

# The columns of a sprite's row. Padding rows have a width of 0. So does the table's last row, whose final columns hold
# the most recent actions.
COLOUR, LEFT, TOP, WIDTH, HEIGHT, AREA, DX, DY, DRIFT_X, DRIFT_Y, CHANGE, STILL, AGE, RANK, PICTURE = range(15)
PICTURE_SIDE = 4
N_COLUMNS = PICTURE + PICTURE_SIDE**2
N_COLOURS, LONGEST = 128, 255  # the colours in the console's palette; the cap on STILL and AGE, in steps
N_SWITCHES = 5
N_PRESSED = 4 * N_SWITCHES  # the joystick's switches at each of the last four steps, newest first

MAX_PIECES = 512  # on one screen; any beyond this are dropped, smallest first, to bound the cost of tracking
MAX_CHANNELS = 128  # the most that OpenCV handles in one image
MAX_TOKENS = 4_096  # patches of an image, or steps of a window
MAX_CODES = 65_536  # categories in one channel of a grid
_SMALLEST_PICTURE = 16  # pixels a side; a smaller grid is better flattened than read with strided convolutions


class FrameLayout(NamedTuple):
    """How an image, or a stack of them, is cut into planes. A plane is a grey frame, or one colour of a frame."""

    shape: tuple[int, int, int]  # planes, height, width
    channels_last: bool
    needs_scaling: bool  # its pixels reach 255, and SB3 won't scale them


class ListSpace(spaces.Box):
    """A ``Sequence`` as a table of fixed size. A row is an item's numbers and then a 1, and padding is all zeros."""

    def __init__(self, sequence: spaces.Sequence, max_length: int) -> None:
        item = spaces.flatten_space(sequence.feature_space)
        assert isinstance(item, spaces.Box)
        low, high = (np.tile(np.r_[ends, flag], (max_length, 1)) for ends, flag in ((item.low, 0), (item.high, 1)))
        with np.errstate(over="ignore"):
            super().__init__(
                np.minimum(low, 0).astype(np.float32), np.maximum(high, 0).astype(np.float32), dtype=np.float32
            )
        self.sequence = sequence

    def pad(self, items: Any) -> np.ndarray:
        """The table of one list, or the tables of a batch of lists. Tables are returned as they are."""
        if isinstance(items, np.ndarray) and items.shape[-2:] == self.shape:
            return items
        if (rows := self._rows(items)) is not None:
            return self._table(rows)
        batch = [self._rows(each) for each in items] if isinstance(items, list | tuple | np.ndarray) else []
        tables = [self._table(rows) for rows in batch if rows is not None]
        if not tables or len(tables) < len(batch):
            raise ValueError(
                f"A list must hold items of {self.sequence.feature_space}, as its space says, not {items!r}"
            )
        return np.stack(tables)

    def _rows(self, items: Any) -> np.ndarray | None:
        """The flattened items as an array (items, columns - 1), or None if ``items`` isn't one list of valid items."""
        item = self.sequence.feature_space
        try:
            if not isinstance(item, spaces.Box):
                each = iterate(self.sequence.stacked_feature_space, items) if self.sequence.stack else items
                items = [_flattened(item, value) for value in each]
            rows = np.asarray(items, np.float32)
            is_batch = rows.ndim > 1 + max(len(item.shape or ()), 1)
            return None if is_batch else rows.reshape(len(rows), self.shape[1] - 1)
        except (ValueError, TypeError, LookupError):
            return None

    def _table(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) > MAX_TOKENS:
            raise ValueError(
                f"This list has {len(rows):,} items, and attention takes at most {MAX_TOKENS:,}. "
                "Have the environment show only those that matter most, such as the nearest"
            )
        if len(rows) > self.shape[0]:
            raise ValueError(
                f"This list has {len(rows):,} items, and the limit is {self.shape[0]:,}. To raise it, wrap the "
                f"environment in sb3_dtqn.PadLists(env, max_length=...), which takes up to {MAX_TOKENS:,}"
            )
        table = np.zeros(self.shape, np.float32)
        table[: len(rows), :-1], table[: len(rows), -1] = rows, 1
        return table


class OneOfSpace(spaces.Box):
    """A ``OneOf`` as a vector. The chosen subspace's slice holds its flattened value and a 1. The rest is zeros."""

    def __init__(self, one_of: spaces.OneOf) -> None:
        parts = [cast(spaces.Box, spaces.flatten_space(part)) for part in one_of.spaces]
        low = np.concatenate([np.r_[np.minimum(part.low, 0), 0] for part in parts])
        high = np.concatenate([np.r_[np.maximum(part.high, 0), 1] for part in parts])
        with np.errstate(over="ignore"):
            super().__init__(low.astype(np.float32), high.astype(np.float32), dtype=np.float32)
        self.one_of = one_of

    def encode(self, value: Any) -> np.ndarray:
        """Encodes one ``(index, value)`` as a vector, or a list of them as a batch. Arrays are returned as they are."""
        if isinstance(value, np.ndarray):
            return value
        if not np.isscalar(value[0]):
            return np.stack([self.encode(each) for each in value])
        runs = [np.zeros(spaces.flatdim(part) + 1) for part in self.one_of.spaces]
        index, part = value
        runs[index] = np.r_[_flattened(self.one_of[index], part), 1]
        return np.concatenate(runs, dtype=np.float32)


def _flattened(space: spaces.Space, value: Any) -> np.ndarray:
    """Gymnasium's ``flatten`` with a range check, without which -1 would be read as the last category."""
    part: Any
    for path, part in leaves(space):
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            offsets = np.asarray(reduce(getitem, path, value)) - part.start
            sizes = part.n if isinstance(part, spaces.Discrete) else part.nvec
            if offsets.shape != part.shape or ((offsets < 0) | (offsets >= sizes)).any():
                raise ValueError(f"{value!r} lies outside {space}: widen the space")
    return np.asarray(spaces.flatten(space, value))


def is_sb3_image(space: spaces.Space) -> bool:
    """Whether SB3 puts its channels first and scales it to 0..1: three axes of uint8, from 0 to 255."""
    return is_image_space(space)


def is_shiftable(space: spaces.Space) -> bool:
    """Whether it is an SB3 image with few enough channels for OpenCV to shift it and put its channels last."""
    return is_sb3_image(space) and frame_layout(as_box(space)).shape[0] <= MAX_CHANNELS


def has_frames(space: spaces.Space) -> bool:
    """Whether its shape allows it to be read as images, if the user asks for that."""
    return isinstance(space, spaces.Box) and 2 <= len(space.shape) <= 4


def is_picture(space: spaces.Space) -> bool:
    """Guesses whether it holds images, from its size and its range of values, for when the user hasn't said."""
    return (
        isinstance(space, spaces.Box)
        and not isinstance(space, ListSpace)
        and has_frames(space)
        and sorted(space.shape)[-2] >= _SMALLEST_PICTURE
        and space.high.max() in (1, 255)
    )


def is_square_of_links(space: spaces.Space) -> bool:
    """Whether it could be a graph's adjacency matrix: square, and from 0 to 1."""
    if isinstance(space, ListSpace) or not has_axes(space):
        return False
    box = as_box(space)
    return box.shape == (len(box.low),) * 2 and not box.low.any() and bool((box.high == 1).all())


def frame_layout(space: spaces.Box) -> FrameLayout:
    image = space.shape[-3:]
    channels_last = len(image) == 3 and stack_axis(image) == 2
    height, width = image[:2] if channels_last else image[-2:]
    needs_scaling = not is_sb3_image(space) and bool(space.high.max() == 255)
    return FrameLayout((prod(space.shape) // (height * width), height, width), channels_last, needs_scaling)


def stack_axis(shape: tuple[int, ...]) -> int:
    """The axis of channels or stacked frames. As in SB3, it is the last axis if that is shorter than the first.

    Stored replay buffers are laid out by this rule, so it can't change.
    """
    return len(shape) - 1 if len(shape) in (2, 3) and shape[-1] < shape[0] else 0


def window_length(space: spaces.Space) -> int:
    """The context length of a ``HistoryWrapper``'s observation space, and 0 for any other space."""
    return space[MASK].shape[0] if isinstance(space, spaces.Dict) and MASK in space.spaces else 0  # type: ignore[index]


def sprite_space(max_sprites: int) -> spaces.Box:
    low, high = np.zeros((max_sprites + 1, N_COLUMNS), np.int16), np.full((max_sprites + 1, N_COLUMNS), 255, np.int16)
    high[:, COLOUR], high[:, AREA], high[:, PICTURE:] = N_COLOURS - 1, 2**15 - 1, 100
    high[:, RANK] = max_sprites
    low[:, DX : DRIFT_Y + 1], high[:, DX : DRIFT_Y + 1] = -512, 512
    return spaces.Box(low, high, dtype=np.int16)


def is_sprites(space: spaces.Space) -> bool:
    """Whether it is the space of ``AtariSprites``, recognised by bounds that no other space would have by chance."""
    return (
        isinstance(space, spaces.Box) and space.shape[1:] == (N_COLUMNS,) and space == sprite_space(len(space.low) - 1)
    )


def check_tokens(name: str, tokens: int, heads: int = 1) -> None:
    """Rejects too many tokens, because attention's memory grows with the square of their number.

    The error quotes the memory of one transformer block for a batch of 32.
    """
    check_limit(name, tokens, MAX_TOKENS, 32 * 4 * int(heads) * int(tokens) ** 2)


def one_step(window: spaces.Space) -> spaces.Box:
    """The space of a single step, given the space of one key of a history window."""
    assert isinstance(window, spaces.Box)
    return spaces.Box(window.low[-1:][0, ...], window.high[-1:][0, ...], window.shape[1:], window.dtype.type)


def leaves(space: spaces.Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], spaces.Space]]:
    """The spaces inside any nesting of Tuples and Dicts, each with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(inner, (*path, key))
    else:
        yield path, space


def key_of(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def pick_keys(keys: Collection[str], observation: Any, path: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Flattens a nested observation to a dict of the parts whose ``key_of`` is in ``keys``."""
    if path and key_of(path) in keys:
        return {key_of(path): observation}
    if not isinstance(observation, dict | tuple | list):
        return {}
    items = observation.items() if isinstance(observation, dict) else enumerate(observation)
    return {key: value for step, inner in items for key, value in pick_keys(keys, inner, (*path, step)).items()}


def as_stored(space: spaces.Space, observation: Any) -> Any:
    """Converts a raw observation, or a list of them, to the space that ``PadLists`` made for the environment."""
    if isinstance(space, ListSpace):
        return space.pad(observation)
    if isinstance(space, OneOfSpace):
        return space.encode(observation)
    if not isinstance(space, spaces.Dict):
        return observation
    may_be_batch = isinstance(observation, list) and observation and not _is_one(space, observation)
    if may_be_batch and all(_is_one(space, each) for each in observation):
        batch = [_by_key(space, each) for each in observation]
        return {key: np.stack([each[key] for each in batch]) for key in space}
    return _by_key(space, observation) or observation


def _by_key(space: spaces.Dict, observation: Any) -> dict[str, Any]:
    """The observation as a flat dict with the space's keys, or an empty dict if any key is missing."""
    parts = space.spaces
    is_flat = isinstance(observation, dict) and observation.keys() == parts.keys()
    picked = observation if is_flat else pick_keys(parts, observation)
    return {key: as_stored(parts[key], picked[key]) for key in parts} if len(picked) == len(parts) else {}


def _is_one(space: spaces.Dict, observation: Any) -> bool:
    """Whether this is a single observation. A list may be a Tuple's parts or a batch, so the shapes must decide."""
    try:
        parts = _by_key(space, observation)
        shapes = [(np.asarray(part, float).shape, space[key].shape or ()) for key, part in parts.items()]
    except (ValueError, TypeError, LookupError):
        return False
    # The shapes are sorted because SB3 may have moved an image's channel axis.
    return bool(parts) and all(sorted(own) == sorted(wanted) for own, wanted in shapes)


def parts_of(space: spaces.Space) -> dict[str, spaces.Space]:
    """The space's parts by key. A space that isn't a Dict is one part, with the key ``""``."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}


def reads_alike(first: spaces.Space, second: spaces.Space) -> bool:
    """Whether a network built for one space can read the other. Bounds and the lengths of lists may differ."""

    def sizes(space: spaces.Space) -> dict[str, Any]:
        return {
            key: part.shape[1] if isinstance(part, ListSpace) else (part.shape, categories(part))
            for key, part in parts_of(space).items()
        }

    return sizes(first) == sizes(second)


def categories(space: spaces.Space) -> list[list[int]]:
    """The start and the size of each variable in a ``Discrete`` or ``MultiDiscrete``. Other spaces have none."""
    if isinstance(space, spaces.Discrete):
        return [[int(space.start), int(space.n)]]
    if isinstance(space, spaces.MultiDiscrete):
        return np.stack([space.start.ravel(), space.nvec.ravel()], axis=1).tolist()
    return []


def is_numeric(space: spaces.Space) -> bool:
    """Whether SB3 can store it and turn it into a tensor."""
    if isinstance(space, spaces.MultiDiscrete):
        return len(space.shape) == 1
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary)


def as_box(space: spaces.Space) -> spaces.Box:
    assert isinstance(space, spaces.Box | spaces.MultiBinary)
    return space if isinstance(space, spaces.Box) else spaces.Box(0, 1, space.shape, np.int8)


def has_axes(space: spaces.Space) -> bool:
    """Whether it is an array with more structure than a vector."""
    is_array = isinstance(space, spaces.Box | spaces.MultiBinary)
    return is_array and len(shape := as_box(space).shape) <= 4 and sum(side > 1 for side in shape) >= 2


def n_codes(space: spaces.Box) -> int:
    """How many whole numbers its bounds span. The count is capped, so that infinite bounds give a finite answer."""
    return round(min(float(space.high.max()) - float(space.low.min()), 1e18)) + 1


def has_codes(space: spaces.Box) -> bool:
    """Guesses whether its values are categories: integers with 3 to 256 values. Binary values need no encoding."""
    return space.dtype.kind in "iu" and 2 < n_codes(space) <= 256


def guess_channel_axis(space: spaces.Box) -> int:
    """Guesses which of a grid's last three axes holds the channels.

    It prefers the axis that leaves a square board, and otherwise takes the shorter of the first and the last. The last
    axis wins ties.
    """
    first, middle, last = space.shape[-3:]
    if first == middle:
        return 2
    if middle == last:
        return 0
    if first == last and may_be_transposed(space):
        return 1
    return 0 if first < last else 2


def may_be_transposed(space: spaces.Box) -> bool:
    """Whether SB3 could have made this space by moving an image's last axis to the front.

    SB3 transposes an image unless its first axis is the shortest.
    """
    return is_sb3_image(space) and space.shape[1] > min(space.shape)
