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

_FEW_CODES = 32  # so few are quickly learned one by one, even if they are counts
_LARGEST_OF_FRACTIONS = 32  # rows; a larger square of floats from 0 to 1 is more likely a picture than a graph
_GRAPHS = ("graph", "matrix")
_OCTAVES = 4
_MOST_WAVED = 32  # numbers in a vector; the waves of more would slow its first layer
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

    adam_eps = 1e-8  # a sparse reward gives gradients far below Rainbow's eps

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Discrete, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        # Only stock DQN leaves the choice to this call, and makes it again at each load, so it must stay the same.
        super().__init__(observation_space, action_space, lr_schedule, **_with_choice(observation_space, kwargs, False))

    @staticmethod
    def choose(
        space: spaces.Space, policy_kwargs: Mapping[str, Any] | None = None, action_space: spaces.Space | None = None
    ) -> dict[str, Any]:
        """These ``policy_kwargs`` with the extractor and every guess written in, after printing the choice.

        ``DTQN`` keeps the result as its own ``policy_kwargs``, so a saved model is never guessed at again.

        :param action_space: for our own policies, to guess also whether an action picks a token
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
        if choices is not None or not kwargs.get("picks"):  # or nothing tells whether it means cells or nodes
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
    """By key. An observation that isn't a Dict has the one key None."""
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
    """A square from 0 to 1 may be a graph, unless the actions can pick its cells or it is as large as a picture."""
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
    """The layers for lists and graphs. In the second block a token learns what the others have seen in the first."""
    return {"depth": 2, "heads": 4} if given.get("width", 4) % 4 == 0 else {"depth": 2}


def _for_picking(reading: Reading, stated: Mapping[str, Any]) -> Reading:
    wanted = {"rows": "as_list", "grid": "neighbours"}.get(reading.kind)
    if wanted is None or stated.keys() & {wanted, "patch_size", "stride"}:
        return reading
    return reading._replace(options=KINDS[reading.kind].settle(reading.space, reading.options.but(**{wanted: True})))


def _choose(
    space: spaces.Space, readings: dict[Any, Reading], given: dict[str, Any]
) -> tuple[type, dict[str, Any], str]:
    """The extractor, its settings, and the observation in words."""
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
    """Bounds can't tell how large fractions really are, nor whether many whole numbers are codes or counts."""
    space, _, options = reading
    if "standardise" in stated or not (isinstance(options, NumberOptions) and isinstance(space, spaces.Box)):
        return reading
    if getattr(options, "codes", False):
        doubtful = "codes" not in stated and n_codes(space) > _FEW_CODES and not is_sb3_image(space)
    else:
        doubtful = space.dtype.kind == "f"
    return reading._replace(options=options.but(standardise=doubtful))
