"""Matches an action's options to tokens, from the user's ``picks`` and the sizes of the spaces."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sb3_dtqn.actions import Choices
from sb3_dtqn.checks import check_choice
from sb3_dtqn.nets.grids import GridTokenizer
from sb3_dtqn.nets.history import HistoryExtractor
from sb3_dtqn.nets.transformer import Transformer
from sb3_dtqn.typed import Flag, Natural, Settings

EXTRA_ACTIONS = 2  # how many actions, such as "pass", may follow those that pick the rows of a table


class Picks(Settings, title="picks"):
    key: str | Sequence[str] | None = None
    """The key of a Dict whose tokens are picked. If you give several keys, the network learns which of them the actions
    pick from."""
    each: Flag | str | Sequence[str] = False
    """Choice `i` is the action of item `i`: True, or the key of that list."""
    first: Natural | None = None
    """How many other actions come before the one that picks token 0. The default is the number of negative actions,
    which is 0 for an ordinary `Discrete` and 1 for `Discrete(n, start=-1)`."""
    extra: Natural | None = None
    """How many other actions come last. For a table or a board, the default is the number of actions that are left
    over."""
    sure: Flag = True
    """Whether you are sure that the actions pick. With False, the agent also learns a plain value for each action, and
    uses it if that improves its predictions."""

    @staticmethod
    def read(given: Any) -> "Picks":
        if not isinstance(given, str | dict) and given is not True:
            raise ValueError(
                f"picks must be True, False, a key of the observation, a dict, or a list of those, not {given!r}"
            )
        return Picks(**(given if isinstance(given, dict) else {} if given is True else {"key": given}))


class Pick(NamedTuple):
    """Options ``first`` to ``first + n_tokens`` of a choice stand for the first tokens of a part of the observation."""

    part: int
    first: int
    n_tokens: int


class Wiring(NamedTuple):
    """Which tokens each choice refers to."""

    picks: list[tuple[Pick, ...]]  # for each choice
    sure: list[bool]  # for each choice
    acting: list[int]  # the parts whose token i is the item that makes choice i
    picked: list[int]  # the parts that some choice may pick from, whatever the sizes


def wire(given: Any, extractor: Any, choices: Choices) -> Wiring:
    """:param given: the policy's ``picks``"""
    is_list = isinstance(given, list | tuple)
    if is_list and len(given) != len(choices):
        raise ValueError(
            f"picks has {len(given)} entries, and {choices.space} has {len(choices)} choices: give one each"
        )
    entries = [Picks.read(entry) if entry else None for entry in (given if is_list else [given] * len(choices))]
    if any(entries):
        check_extractor(extractor)
    if is_list and any(entry and entry.each for entry in entries):
        raise ValueError("each is about all choices at once: give picks=dict(each=...) in place of a list")

    picks, picked = [], set()
    for entry, size, start in zip(entries, choices.sizes.tolist(), choices.starts.tolist(), strict=True):
        parts = [] if entry is None or (entry.each and entry.key is None) else _parts(entry.key, extractor, "picks")
        found = [_pick(entry, extractor, part, size, start) for part in parts if entry]
        # A guess names its keys for all choices at once, so it may name a table that suits only some.
        is_guess = entry is not None and not entry.sure and len(choices) > 1
        picks.append(tuple(pick for pick in found if not is_guess or _suits(pick, extractor, size)))
        picked.update(parts)
    each = entries[0].each if entries[0] else False
    acting = _parts(None if each is True else each, extractor, "each") if each else []
    if acting:
        _check_acting(extractor, acting, choices)
    return Wiring(picks, [entry is not None and entry.sure for entry in entries], acting, sorted(picked))


def check_extractor(extractor: Any) -> None:
    if not isinstance(extractor, Transformer) or extractor.attending or isinstance(extractor, HistoryExtractor):
        raise ValueError(f"picks needs the extractor for rows, grids or Dicts, not {type(extractor).__name__}")


def _parts(keys: str | Sequence[str] | None, extractor: Any, name: str) -> list[int]:
    if keys is None and len(extractor.keys) > 1:
        raise ValueError(f"{name} must name the key whose tokens are meant, one of {extractor.keys}")
    keys = extractor.keys if keys is None else [keys] if isinstance(keys, str) else keys
    for key in keys:
        check_choice(name, key, extractor.keys)
        tokenizer = extractor.tokenizers[extractor.keys.index(key)]
        if isinstance(tokenizer, GridTokenizer) and tokenizer.layout != tokenizer.board[:2]:
            raise ValueError("picks needs a token for each cell: give the extractor neighbours=True or patch_size=1")
    return [extractor.keys.index(key) for key in keys]


def _pick(picks: Picks, extractor: Any, part: int, size: int, start: int) -> Pick:
    """Matches the options of a choice to a part's tokens. The choice has ``size`` options, numbered from ``start``."""
    tokenizer = extractor.tokenizers[part]
    fewest = 1 if tokenizer.varies else tokenizer.n_tokens
    first = max(min(-start, size - fewest), 0) if picks.first is None else picks.first
    count = min(size - first - (picks.extra or 0), tokenizer.n_tokens)
    if picks.sure and count < fewest:
        raise ValueError(f"picks needs an action for each token of {tokenizer.cut}, and a choice of {size} has too few")
    return Pick(part, first, max(count, 0))


def _suits(pick: Pick, extractor: Any, size: int) -> bool:
    tokenizer = extractor.tokenizers[pick.part]
    return tokenizer.varies or (pick.n_tokens == tokenizer.n_tokens and size - pick.n_tokens <= EXTRA_ACTIONS)


def _check_acting(extractor: Any, parts: list[int], choices: Choices) -> None:
    if len(set(choices.sizes.tolist())) > 1:
        raise ValueError(f"each needs the same options for every item, and these differ: {choices.space}")
    for tokenizer in (extractor.tokenizers[part] for part in parts):
        if not tokenizer.varies and tokenizer.n_tokens != len(choices):
            raise ValueError(f"each needs a choice for each token of {tokenizer.cut}, and there are {len(choices)}")
