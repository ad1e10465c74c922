"""Maps discrete action spaces to columns of Q-values.

An action consists of one or more choices, and the network has a column for each option of each choice.

Inside the package an action is a *row*, with a whole number for each choice. Environments and ``predict`` use the
action space's own form, such as a tuple or a dict.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dtqn.checks import check_limit

CONTINUOUS_ADVICE = (
    "A Q-network can only make discrete choices. Use SB3's SAC or PPO with one of our extractors, as in "
    "policy_kwargs=sb3_dtqn.AutoPolicy.choose(env.observation_space), or a config for --algo ppo"
)
MAX_OPTIONS = 1_000_000
_NESTED = (spaces.Tuple, spaces.Dict, spaces.OneOf)


def is_discrete(space: spaces.Space) -> bool:
    """Whether the space has a finite number of actions."""
    parts = list(_plain_parts(space))
    return bool(parts) and all(
        isinstance(part, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
        or (isinstance(part, spaces.Box) and part.dtype.kind in "iub" and part.is_bounded())
        for part in parts
    )


def check_discrete(space: spaces.Space) -> None:
    if not is_discrete(space):
        raise ValueError(f"These actions are continuous or unbounded: {space}. {CONTINUOUS_ADVICE}")


class Choices:
    """Lays out a discrete action space as columns of Q-values, in the same order as MaskablePPO's masks."""

    def __init__(self, space: spaces.Space) -> None:
        check_discrete(space)
        self.space: Any = space
        parts = _plain_parts(space)
        self.starts, ends = (np.concatenate(side) for side in zip(*map(_bounds, parts), strict=True))
        n_options = (ends.astype(float) - self.starts + 1).sum()
        check_limit("The number of options in the action space", int(n_options), MAX_OPTIONS, 1e5 * n_options)
        self.sizes = ends - self.starts + 1
        first = self.sizes.cumsum() - self.sizes
        self.n_columns, self.shifts = int(self.sizes.sum()), first - self.starts
        # (choices, most options): the columns of each choice. A choice with fewer options repeats its last column.
        self.options = first[:, None] + np.minimum(np.arange(self.sizes.max()), self.sizes[:, None] - 1)
        self.is_nested = isinstance(space, _NESTED)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def row_space(self) -> spaces.Space:
        """The space of the actions that replay stores. It is the action space itself if SB3's buffers accept that."""
        space = self.space
        is_vector = isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and len(space.shape) == 1
        if is_vector or isinstance(space, spaces.Discrete):
            return space
        return spaces.MultiDiscrete(self.sizes, start=self.starts)

    def as_actions(self, rows: np.ndarray) -> np.ndarray:
        """(n, choices) -> n actions that the space contains. Tuples and dicts come in an array of objects."""
        if not self.is_nested:
            return rows.reshape(-1, *self.space.shape).astype(self.space.dtype)
        return np.fromiter((_assembled(self.space, iter(row)) for row in rows), object, len(rows))

    def as_rows(self, actions: Any) -> np.ndarray:
        """Converts one action, or several, to rows (n, choices). Actions that are already rows are not changed."""
        if self.is_nested and not (isinstance(actions, np.ndarray) and actions.dtype != object):
            each = [actions] if isinstance(actions, tuple | dict) else actions
            actions = [_row(self.space, action) for action in each]
        return np.reshape(actions, (-1, len(self))).astype(np.int64)

    def flat_mask(self, mask: Any) -> np.ndarray:
        """Flattens a mask, which may be shaped like a board or have the form that the space's ``sample`` takes."""
        return _flat_mask(self.space, mask)

    def columns(self, rows: np.ndarray) -> np.ndarray:
        """(..., choices) -> (..., choices): the column of each chosen option."""
        return rows.astype(np.int64) + self.shifts

    def taken(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(n, columns) -> (n, choices): the entries of the options that make up each of the n actions."""
        return values[np.arange(len(values))[:, None], self.columns(rows)]

    def best(self, values: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """(n, columns) -> (n, choices): the legal options with the highest values."""
        by_choice = (values if masks is None else np.where(masks, values, -np.inf))[:, self.options]
        return self.starts + by_choice.argmax(axis=-1)

    def draw(self, masks: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Samples one action for each row of ``masks``, uniformly among the legal actions."""
        return self.as_actions(self.best(random.random(masks.shape), masks))


def _items(space: Any) -> list[tuple[Any, spaces.Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _plain_parts(space: spaces.Space) -> Iterator[spaces.Space]:
    """Yields the non-nested spaces inside ``space``.

    A ``OneOf`` yields a ``Discrete`` that selects a subspace, and then the parts of all its subspaces. Only the parts
    of the selected subspace affect the action.
    """
    if isinstance(space, spaces.OneOf):
        yield spaces.Discrete(len(space))
    if isinstance(space, _NESTED):
        for _, inner in _items(space):
            yield from _plain_parts(inner)
    else:
        yield space


def _bounds(part: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last option of each choice in a non-nested space."""
    if isinstance(part, spaces.Box):
        return part.low.ravel().astype(np.int64), part.high.ravel().astype(np.int64)
    if isinstance(part, spaces.MultiBinary):
        return np.zeros(spaces.flatdim(part), np.int64), np.ones(spaces.flatdim(part), np.int64)
    starts = np.ravel(part.start).astype(np.int64)
    return starts, starts + np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec).astype(np.int64) - 1


def _assembled(space: Any, numbers: Iterator[Any]) -> Any:
    """Builds an action of the space by consuming the next numbers of a row."""
    if isinstance(space, spaces.Dict):
        return {key: _assembled(inner, numbers) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assembled(inner, numbers) for inner in space)
    if isinstance(space, spaces.OneOf):
        chosen = next(numbers)
        return chosen, [_assembled(inner, numbers) for inner in space.spaces][chosen]
    values = np.array([next(numbers) for _ in np.ndindex(space.shape)], space.dtype).reshape(space.shape)
    return values[()] if isinstance(space, spaces.Discrete) else values


def _row(space: Any, action: Any) -> np.ndarray:
    if isinstance(space, spaces.OneOf):
        chosen, value = action
        rows = [_row(inner, value) if i == chosen else Choices(inner).starts for i, inner in _items(space)]
        return np.concatenate([[chosen], *rows])
    if isinstance(space, _NESTED):
        return np.concatenate([_row(inner, action[key]) for key, inner in _items(space)])
    return np.ravel(action).astype(np.int64)


def _flat_mask(space: Any, mask: Any) -> np.ndarray:
    if mask is None and space is not None:  # as in Gymnasium, None allows every option of this part
        return np.ones(Choices(space).n_columns, bool)
    if isinstance(space, _NESTED) and isinstance(mask, dict | tuple) and len(mask) == len(space):
        free = [np.ones(len(space), bool)] if isinstance(space, spaces.OneOf) else []  # the choice among its spaces
        return np.concatenate([*free, *(_flat_mask(inner, mask[key]) for key, inner in _items(space))])
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        return np.concatenate([_flat_mask(None, part) for part in mask])
    flat = np.array(mask).ravel()
    # Gymnasium's MultiBinary mask has one number for each bit: 0 or 1 fixes the bit, and 2 leaves it free. Booleans
    # aren't read that way, since they could mean either a fixed value or whether the bit may be set.
    is_by_bit = isinstance(space, spaces.MultiBinary) and flat.size == spaces.flatdim(space)
    if is_by_bit and flat.dtype.kind in "iu" and np.isin(flat, (0, 1, 2)).all():
        return np.stack([flat != 1, flat != 0], axis=1).ravel()
    return flat
