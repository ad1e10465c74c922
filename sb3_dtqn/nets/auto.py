"""``"AutoPolicy"``: a network that suits the observations."""

from collections.abc import Mapping
from math import prod
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_dtqn.actions import Choices
from sb3_dtqn.nets.extractors import ConvDTQNExtractor
from sb3_dtqn.nets.graphs import MOST_PICTURED, describes_nodes
from sb3_dtqn.nets.guessing import describe_guess, guess_picks, referred_keys
from sb3_dtqn.nets.kinds import KINDS, Reading, kind_of, read, read_keys
from sb3_dtqn.nets.picks import EXTRA_ACTIONS
from sb3_dtqn.nets.pixels import image_stem
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.nets.scaling import NumberOptions
from sb3_dtqn.nets.settings import Layers
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.nets.structured import (
    DictDTQNExtractor,
    GridDTQNExtractor,
    RowDTQNExtractor,
    TokenDTQNExtractor,
    VectorExtractor,
)
from sb3_dtqn.spaces import as_box, is_numeric, is_sb3_image, is_sprites, is_square_of_links, n_codes, window_length

_FEW_CODES = 32  # this few values are quickly learned as separate categories, even if they are really counts
_LARGEST_OF_FRACTIONS = 32  # rows; a larger square of floats from 0 to 1 is more likely a picture than a graph
_GRAPHS = ("graph", "matrix")
_OCTAVES = 4
_MOST_WAVED = 32  # numbers in a vector; with more, the extra inputs from ``Waves`` would slow the first layer
_EXTRACTORS = {
    "image": ConvDTQNExtractor,
    "grid": GridDTQNExtractor,
    "rows": RowDTQNExtractor,
    "vector": VectorExtractor,
}


class AutoPolicy(QPolicy):
    """Chooses the extractor from the observation space, unless ``features_extractor_class`` names one.

    ``features_extractor_kwargs`` go to the extractor that is chosen. The other arguments are ``QPolicy``'s.
    """

    adam_eps = 1e-8  # sparse rewards give gradients far smaller than Rainbow's Adam epsilon

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Discrete, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        # DTQN calls `choose` beforehand and saves the result. Stock DQN relies on this call instead, and repeats it at
        # each load, so the choice that is made here must never change.
        super().__init__(observation_space, action_space, lr_schedule, **_with_choice(observation_space, kwargs, False))

    @staticmethod
    def choose(
        space: spaces.Space, policy_kwargs: Mapping[str, Any] | None = None, action_space: spaces.Space | None = None
    ) -> dict[str, Any]:
        """Returns ``policy_kwargs`` with the chosen extractor and all guesses filled in, and prints the choice.

        ``DTQN`` keeps the result as its ``policy_kwargs``, so loading a saved model doesn't repeat the guesses.

        :param action_space: give it for this package's policies, to also guess whether an action picks a token
        """
        return _with_choice(space, policy_kwargs, True, action_space)


def _with_choice(
    space: spaces.Space, policy_kwargs: Mapping[str, Any] | None, stored: bool, actions: spaces.Space | None = None
) -> dict[str, Any]:
    kwargs = dict(policy_kwargs or {})
    if kwargs.get("features_extractor_class") is not None:
        return kwargs
    if window_length(space):
        raise ValueError('Under HistoryWrapper, use "HistoryPolicy", not "AutoPolicy"')
    given = dict(kwargs.get("features_extractor_kwargs") or {})
    readings = _read_parts(space, given)
    if stored:
        readings = {key: _distrusting(reading, _stated(given, key)) for key, reading in readings.items()}
        choices = None if actions is None else Choices(actions)
        # With picks but no action space, there is no telling whether actions pick a square's cells or its nodes.
        if choices is not None or not kwargs.get("picks"):
            readings = {key: _as_matrix(key, readings, _stated(given, key), choices) for key in readings}
        if kwargs.get("picks") is None and choices is not None and given.get("readout") != "flatten":
            kwargs.update(guess_picks(readings, given, choices))
    referred = referred_keys(kwargs.get("picks"), readings)
    for key in referred:
        readings[key] = _for_picking(readings[key], _stated(given, key))
    if stored:
        readings = {key: _with_position(reading, _stated(given, key)) for key, reading in readings.items()}
        if any(reading.kind in _GRAPHS or getattr(reading.options, "as_list", False) for reading in readings.values()):
            given = {**_for_lists(given), **given}
    picked = describe_guess(kwargs.get("picks"), readings)
    extractor, settings, what = _choose(space, readings, given)
    if stored and extractor is VectorExtractor and _is_short_box(space):
        settings.setdefault("octaves", _OCTAVES)
    if not kwargs.get("normalize_images", True) and extractor in (GridDTQNExtractor, DictDTQNExtractor):
        settings["normalize_images"] = False
    print(
        f"AutoPolicy chose {extractor.__name__} for {what}.{picked} To overrule it, give policy_kwargs a "
        f"features_extractor_class{', picks' * bool(picked)} or features_extractor_kwargs."
    )
    return {**kwargs, "features_extractor_class": extractor, "features_extractor_kwargs": settings}


def _is_short_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and prod(space.shape) <= _MOST_WAVED


def _read_parts(space: spaces.Space, given: dict[str, Any]) -> dict[Any, Reading]:
    """Decides how to read each key of the observation. An observation that isn't a Dict has the single key None."""
    if isinstance(space, spaces.Dict):
        return read_keys(space, DictDTQNExtractor.tokenizer.Options(keys=given.get("keys", {})).given["keys"])
    if not is_numeric(space):
        raise ValueError(f"A network can't read {space}: wrap the environment in sb3_dtqn.usable_observations")
    if is_sprites(space):
        return {}
    kind = (
        "rows" if {"position", "as_list", "ordered"} & given.keys() and len(space.shape or ()) == 2 else kind_of(space)
    )
    return {None: read(space, {"kind": kind, **KINDS[kind].Options.among(given)})}


def _stated(given: dict[str, Any], key: str | None) -> Mapping[str, Any]:
    return given if key is None else given.get("keys", {}).get(key, {})


def _as_matrix(key: Any, readings: dict[Any, Reading], stated: Mapping[str, Any], choices: Choices | None) -> Reading:
    """Reads a square of values from 0 to 1 as an adjacency matrix, where that is plausible.

    The reading is left alone if the user has stated options for it, if the actions could pick its cells, or if it is as
    large as a picture and the actions don't match its nodes.
    """
    space = readings[key].space
    says_how = stated.keys() - Layers.model_fields.keys() - {"size", "features_dim", "standardise"}
    if not is_square_of_links(space) or says_how or stated.get("readout") == "flatten":
        return readings[key]
    n_nodes = as_box(space).shape[0]
    sizes = [] if choices is None else [*choices.sizes.tolist(), len(choices)]
    may_pick_cells = any(size >= n_nodes**2 for size in sizes)
    may_pick_nodes = any(0 <= size - n_nodes <= EXTRA_ACTIONS for size in sizes)
    largest = _LARGEST_OF_FRACTIONS if as_box(space).dtype.kind == "f" else MOST_PICTURED
    if may_pick_cells or (n_nodes > largest and not may_pick_nodes):
        return readings[key]
    others = {other: reading.space for other, reading in readings.items() if not is_square_of_links(reading.space)}
    return read(
        space, {"kind": "matrix", "nodes": [other for other in others if describes_nodes(others[other], n_nodes)]}
    )


def _with_position(reading: Reading, stated: Mapping[str, Any]) -> Reading:
    if reading.kind != "rows" or not reading.options.as_list or stated.keys() & {"position", "learn_position"}:
        return reading
    return reading._replace(options=reading.options.but(learn_position=True))


def _for_lists(given: Mapping[str, Any]) -> dict[str, Any]:
    """Default layers for lists and graphs. A second block lets a token use what the others gathered in the first."""
    return {"depth": 2, "heads": 4} if given.get("width", 4) % 4 == 0 else {"depth": 2}


def _for_picking(reading: Reading, stated: Mapping[str, Any]) -> Reading:
    wanted = {"rows": "as_list", "grid": "neighbours"}.get(reading.kind)
    if wanted is None or stated.keys() & {wanted, "patch_size", "stride"}:
        return reading
    return reading._replace(options=KINDS[reading.kind].settle(reading.space, reading.options.but(**{wanted: True})))


def _choose(
    space: spaces.Space, readings: dict[Any, Reading], given: dict[str, Any]
) -> tuple[type, dict[str, Any], str]:
    """Returns the extractor's class, its settings, and a description of the observation."""
    if isinstance(space, spaces.Dict):
        keys = {key: {"kind": reading.kind, **reading.options.model_dump()} for key, reading in readings.items()}
        what = ", ".join(f"{key!r} as {reading.describe()}" for key, reading in readings.items())
        return DictDTQNExtractor, {**given, "keys": keys}, what
    if is_sprites(space):
        return SpriteDTQNExtractor, given, "a list of sprites"
    reading, kind = readings[None], readings[None].kind
    fitted: dict[str, Any] = {} if kind in _EXTRACTORS else {"tokenizer": kind}
    if kind == "image" and given.get("size", "small") == "small":
        fitted["stem"] = image_stem(space)
    settings = {**fitted, **given, **reading.options.model_dump()}
    return _EXTRACTORS.get(kind, TokenDTQNExtractor), settings, reading.describe()


def _distrusting(reading: Reading, stated: Mapping[str, Any]) -> Reading:
    """Turns on ``standardise`` where the space's bounds can't be trusted.

    Bounds don't tell how large floats really are, nor whether a wide range of integers holds categories or counts.
    """
    space, _, options = reading
    if "standardise" in stated or not (isinstance(options, NumberOptions) and isinstance(space, spaces.Box)):
        return reading
    if getattr(options, "codes", False):
        doubtful = "codes" not in stated and n_codes(space) > _FEW_CODES and not is_sb3_image(space)
    else:
        doubtful = space.dtype.kind == "f"
    return reading._replace(options=options.but(standardise=doubtful))
