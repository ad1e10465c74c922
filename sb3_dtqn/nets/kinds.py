"""The kinds of token, and how to read an observation or a key of a Dict, from the user's options and from guesses.

A model that names an extractor without stating its options repeats these guesses when it is loaded, so the guesses must
never change. Better guesses belong in ``AutoPolicy``, which saves what it chose.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

from sb3_dtqn.checks import check_choice
from sb3_dtqn.nets.graphs import GraphTokenizer, MatrixTokenizer
from sb3_dtqn.nets.grids import GridTokenizer
from sb3_dtqn.nets.pixels import ImageTokenizer
from sb3_dtqn.nets.rows import RowTokenizer, VectorTokenizer
from sb3_dtqn.nets.tokens import Tokenizer
from sb3_dtqn.spaces import is_numeric

# Unless the user names one, a space is of the first kind that fits it.
KINDS: dict[str, type[Tokenizer]] = {
    "graph": GraphTokenizer,
    "image": ImageTokenizer,
    "grid": GridTokenizer,
    "rows": RowTokenizer,
    "vector": VectorTokenizer,
    "matrix": MatrixTokenizer,
}


class Reading(NamedTuple):
    space: spaces.Space
    kind: str
    options: Any

    def describe(self) -> str:
        return KINDS[self.kind].describe(self.space, self.options)

    def build(self, width: int) -> Tokenizer:
        return KINDS[self.kind](self.space, width, self.options)


def kind_of(space: spaces.Space) -> str:
    return next((kind for kind, tokenizer in KINDS.items() if tokenizer.fits(space)), "vector")


def read(space: spaces.Space, stated: Mapping[str, Any]) -> Reading:
    """:param stated: any of ``kind`` and that kind's own options"""
    kind = stated.get("kind") or kind_of(space)
    check_choice("kind", kind, KINDS)
    options = KINDS[kind].Options
    if unknown := sorted(set(stated) - {"kind", *options.model_fields}):
        known = ", ".join(["kind", *options.model_fields])
        raise ValueError(f"The kind {kind!r} has no setting {', '.join(unknown)}. It takes: {known}")
    return Reading(space, kind, KINDS[kind].settle(space, options(**options.among(stated))))


def read_keys(space: spaces.Space, keys: Mapping[str, Mapping[str, Any]], **shared: Any) -> dict[str, Reading]:
    """Decides how to read each key of a Dict. A key that a network can't read is left out, with a warning."""
    if not isinstance(space, spaces.Dict):
        raise ValueError(f'DictDTQNExtractor takes a Dict space, not {space}: try "AutoPolicy"')
    if unknown := [key for key in keys if key not in space.spaces]:
        raise ValueError(f"keys names {unknown}, but the observation's keys are {list(space)}")
    readings = {}
    for key, part in space.items():
        if not is_numeric(part):
            warnings.warn(f"The key {key!r} is left out, as a network can't read {part}", stacklevel=2)
            continue
        try:
            readings[key] = read(part, {**shared, **keys.get(key, {})})
        except ValueError as error:
            raise ValueError(f"For the key {key!r}: {error}") from error
    if not readings:
        raise ValueError(f"No key of {space} holds numbers: encode one with a wrapper")
    return readings
