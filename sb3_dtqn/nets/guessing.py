"""Guesses from shapes which parts of an observation the actions may refer to. Training shows whether they do."""

from collections.abc import Collection, Mapping
from math import prod
from typing import Any

from sb3_dtqn.actions import Choices
from sb3_dtqn.nets.grids import board_of
from sb3_dtqn.nets.kinds import Reading, read
from sb3_dtqn.nets.picks import EXTRA_ACTIONS, Picks
from sb3_dtqn.nets.transformer import WHOLE
from sb3_dtqn.spaces import ListSpace, as_box

_MOST_CELLS = 128  # on a larger board, a token for each cell makes updates too slow to be the default

Readings = dict[Any, Reading]  # by key. An observation that isn't a Dict has the one key None.


def guess_picks(readings: Readings, given: Mapping[str, Any], choices: Choices) -> dict[str, Any]:
    """Guesses the policy's ``picks``, and returns it as a keyword, or returns no keyword if nothing fits.

    The candidates are lists, graphs, and tables or boards that have a token for each option or for each choice.

    A table of whole numbers that was read as a board is changed to rows in ``readings``, if its rows match the actions.
    """
    sizes = set(choices.sizes.tolist())
    n_items = len(choices) if len(choices) > 1 and len(sizes) == 1 else None  # if each choice could be an item's action
    picked, acting = [], []

    def fits(n_tokens: int) -> tuple[bool, bool]:
        return any(0 <= size - n_tokens <= EXTRA_ACTIONS for size in sizes), n_tokens == n_items

    for key, (space, kind, options) in list(readings.items()):
        stated, verdict = given if key is None else given.get("keys", {}).get(key, {}), (False, False)
        if isinstance(space, ListSpace):
            verdict = max(sizes) > 2, n_items is not None
        elif kind in ("rows", "matrix"):
            verdict = fits(as_box(space).shape[0])
        elif kind == "grid" and not {"patch_size", "stride"} & stated.keys():
            shape, cells = as_box(space).shape, prod(board_of(space, options.channel_axis)[:2])
            may_be_counts = not stated.keys() & {"kind", "codes"} and (options.standardise or not options.codes)
            if cells <= _MOST_CELLS and any(fits(cells)):
                verdict = fits(cells)
            elif may_be_counts and len(shape) == 2 and shape[1] <= shape[0] and any(fits(shape[0])):
                readings[key], verdict = read(space, {"kind": "rows", "standardise": True}), fits(shape[0])
        picked += [key or WHOLE] * verdict[0]
        acting += [key or WHOLE] * verdict[1]
    return {"picks": {"key": picked, "each": acting, "sure": False}} if picked or acting else {}


def _names(picks: Picks) -> list[Any]:
    """The keys that ``key`` and ``each`` name. True stands for the observation's only key."""
    named = [picks.key if picks.key is not None else not picks.each, picks.each]
    return [name for names in named if names for name in (names if isinstance(names, list | tuple) else [names])]


def referred_keys(picks: Any, keys: Collection[Any]) -> list[Any]:
    """The keys that ``picks`` refers to. Unknown names are ignored here, since the network raises for them."""
    entries = picks if isinstance(picks, list | tuple) else [picks]
    names = [name for entry in entries if entry for name in _names(Picks.read(entry))]
    return [key for key in keys if key in names or (names and len(keys) == 1)]


def describe_guess(picks: Any, readings: Readings) -> str:
    if not isinstance(picks, dict) or Picks.read(picks).sure:
        return ""

    def tokens(names: Any) -> str:
        keys = referred_keys({"key": names}, readings)
        words = {"grid": "cell", "graph": "node", "matrix": "node"}
        return " or ".join(f"{words.get(readings[key].kind, 'row')}{f' of {key!r}' if key else ''}" for key in keys)

    guess = Picks.read(picks)
    ways = [f"an action picks a {tokens(guess.key or WHOLE)}"] if guess.key or not guess.each else []
    ways += [f"each {tokens(WHOLE if guess.each is True else guess.each)} takes an action"] if guess.each else []
    return f" It will learn whether {', and whether '.join(ways)}."
