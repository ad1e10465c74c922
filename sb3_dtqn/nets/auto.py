"""``"AutoPolicy"``: a network that suits the observations."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_dtqn.nets.extractors import ConvDTQNExtractor
from sb3_dtqn.nets.kinds import KINDS, Reading, kind_of, read, read_keys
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
from sb3_dtqn.spaces import is_numeric, is_sb3_image, is_sprites, n_codes, window_length

_FEW_CODES = 32  # so few are quickly learned one by one, even if they are counts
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
    def choose(space: spaces.Space, policy_kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """These ``policy_kwargs`` with the extractor and every guess written in, after printing the choice.

        ``DTQN`` keeps the result as its own ``policy_kwargs``, so a saved model is never guessed at again.
        """
        return _with_choice(space, policy_kwargs, stored=True)


def _with_choice(space: spaces.Space, policy_kwargs: Mapping[str, Any] | None, stored: bool) -> dict[str, Any]:
    kwargs = dict(policy_kwargs or {})
    if kwargs.get("features_extractor_class") is not None:
        return kwargs
    if window_length(space):
        raise ValueError('Under HistoryWrapper, use "HistoryPolicy", not "AutoPolicy"')
    extractor, settings, what = _choose(space, dict(kwargs.get("features_extractor_kwargs") or {}), stored)
    if not kwargs.get("normalize_images", True) and extractor in (GridDTQNExtractor, DictDTQNExtractor):
        settings["normalize_images"] = False
    print(
        f"AutoPolicy chose {extractor.__name__} for {what}. To overrule it, give policy_kwargs a "
        "features_extractor_class or features_extractor_kwargs."
    )
    return {**kwargs, "features_extractor_class": extractor, "features_extractor_kwargs": settings}


def _choose(space: spaces.Space, given: dict[str, Any], stored: bool) -> tuple[type, dict[str, Any], str]:
    """The extractor, its settings, and the observation in words."""
    if isinstance(space, spaces.Dict):
        stated = DictDTQNExtractor.tokenizer.Options(keys=given.get("keys", {})).given["keys"]
        readings = {
            key: _distrusting(reading, stated.get(key, {})) if stored else reading
            for key, reading in read_keys(space, stated).items()
        }
        keys = {key: {"kind": reading.kind, **reading.options.model_dump()} for key, reading in readings.items()}
        what = ", ".join(f"{key!r} as {reading.describe()}" for key, reading in readings.items())
        return DictDTQNExtractor, {**given, "keys": keys}, what
    if not is_numeric(space):
        raise ValueError(f"A network can't read {space}: wrap the environment in sb3_dtqn.usable_observations")
    if is_sprites(space):
        return SpriteDTQNExtractor, given, "a list of sprites"
    kind = kind_of(space)
    reading = read(space, {"kind": kind, **KINDS[kind].Options.among(given)})
    reading = _distrusting(reading, given) if stored else reading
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
