"""``"AutoPolicy"``: a network that suits the observations."""

from collections.abc import Mapping
from math import prod
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_dtqn.nets.extractors import ConvDTQNExtractor
from sb3_dtqn.nets.grids import board_of
from sb3_dtqn.nets.kinds import KINDS, Reading, kind_of, read, read_keys
from sb3_dtqn.nets.picking import Picks
from sb3_dtqn.nets.pixels import image_stem
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.nets.scaling import NumberOptions
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.nets.structured import (
    DictDTQNExtractor,
    GridDTQNExtractor,
    RowDTQNExtractor,
    TokenDTQNExtractor,
    VectorExtractor,
)
from sb3_dtqn.spaces import ListSpace, as_box, is_numeric, is_sb3_image, is_sprites, n_codes, window_length

_FEW_CODES = 32  # so few are quickly learned one by one, even if they are counts
_EXTRA_ACTIONS = 2
_MOST_CELLS = 128  # on a larger board, a token for each cell makes updates too slow to choose unasked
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
    if kwargs.get("picks") is None and isinstance(actions, spaces.Discrete) and given.get("readout") != "flatten":
        kwargs.update(_guess_picks(readings, given, actions))
    picked = ""
    if kwargs.get("picks"):
        picks = Picks.read(kwargs["picks"])
        if (key := picks.key if None not in readings else None) in readings:
            readings[key] = _for_picking(readings[key], _stated(given, key))
        one = "cell" if key in readings and readings[key].kind == "grid" else "row"
        picked = "" if picks.sure else f" It guesses that each action picks a {one}{f' of {key!r}' if key else ''}."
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


def _guess_picks(readings: dict[Any, Reading], given: dict[str, Any], actions: spaces.Discrete) -> dict[str, Any]:
    """A table or board with as many tokens as there are actions, give or take a few such as "pass", or else a list."""
    sized, lists = [], []
    for key, (space, kind, options) in list(readings.items()):
        stated, shape = _stated(given, key), as_box(space).shape if kind in ("rows", "grid") else ()
        if isinstance(space, ListSpace):
            lists += [key] if actions.n > 2 else []
        elif kind == "rows" and 0 <= actions.n - shape[0] <= _EXTRA_ACTIONS:
            sized.append(key)
        elif kind == "grid" and not {"patch_size", "stride"} & stated.keys():
            may_be_counts = not stated.keys() & {"kind", "codes"} and (options.standardise or not options.codes)
            cells = prod(board_of(space, options.channel_axis)[:2])
            if 0 <= actions.n - cells <= _EXTRA_ACTIONS and cells <= _MOST_CELLS:
                sized.append(key)
            elif may_be_counts and len(shape) == 2 and shape[1] < shape[0] <= actions.n <= shape[0] + _EXTRA_ACTIONS:
                readings[key] = read(space, {"kind": "rows", "standardise": True})
                sized.append(key)
    candidates = sized or lists
    return {"picks": {"key": candidates[0], "sure": False}} if len(candidates) == 1 else {}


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
