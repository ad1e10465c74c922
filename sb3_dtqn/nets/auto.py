"""``"AutoPolicy"``: a network that suits the observations."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_dtqn.nets.extractors import ConvDTQNExtractor
from sb3_dtqn.nets.policies import QPolicy
from sb3_dtqn.nets.readings import image_stem, read, read_keys, setting_names
from sb3_dtqn.nets.sprites import SpriteDTQNExtractor
from sb3_dtqn.nets.structured import DictDTQNExtractor, GridDTQNExtractor, RowDTQNExtractor, VectorExtractor
from sb3_dtqn.spaces import is_numeric, is_sprites, kind_of, window_length

_EXTRACTORS = {"image": ConvDTQNExtractor, "grid": GridDTQNExtractor, "rows": RowDTQNExtractor}


class AutoPolicy(QPolicy):
    """Chooses the extractor from the observation space, unless ``features_extractor_class`` names one.

    ``features_extractor_kwargs`` go to the extractor that is chosen. The other arguments are ``QPolicy``'s.
    """

    adam_eps = 1e-8  # a sparse reward gives gradients far below Rainbow's eps

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Discrete, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        super().__init__(observation_space, action_space, lr_schedule, **self.choose(observation_space, kwargs))

    @staticmethod
    def choose(space: spaces.Space, policy_kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """These ``policy_kwargs`` with the extractor and every guess written in, after printing the choice.

        ``DTQN`` keeps the result as its own ``policy_kwargs``, so a saved model is never guessed at again.
        """
        kwargs = dict(policy_kwargs or {})
        if kwargs.get("features_extractor_class") is not None:
            return kwargs
        if window_length(space):
            raise ValueError('Under HistoryWrapper, use "HistoryPolicy", not "AutoPolicy"')
        extractor, settings, what = _choose(space, dict(kwargs.get("features_extractor_kwargs") or {}))
        if not kwargs.get("normalize_images", True) and extractor in (GridDTQNExtractor, DictDTQNExtractor):
            settings["normalize_images"] = False
        print(
            f"AutoPolicy chose {extractor.__name__} for {what}. To overrule it, give policy_kwargs a "
            "features_extractor_class or features_extractor_kwargs."
        )
        return {**kwargs, "features_extractor_class": extractor, "features_extractor_kwargs": settings}


def _choose(space: spaces.Space, given: dict[str, Any]) -> tuple[type, dict[str, Any], str]:
    """The extractor, its settings, and the observation in words."""
    if isinstance(space, spaces.Dict):
        readings = read_keys(space, given.get("keys", {}))
        keys = {key: {"kind": reading.kind, **asdict(reading)} for key, reading in readings.items()}
        what = ", ".join(f"{key!r} as {reading.describe(space[key])}" for key, reading in readings.items())
        return DictDTQNExtractor, {**given, "keys": keys}, what
    if not is_numeric(space):
        raise ValueError(f"A network can't read {space}: wrap the environment in sb3_dtqn.usable_observations")
    if is_sprites(space):
        return SpriteDTQNExtractor, given, "a list of sprites"
    kind = kind_of(space)
    reading = read(space, {"kind": kind, **{name: given[name] for name in setting_names(kind) if name in given}})
    fitted = {"stem": image_stem(space)} if kind == "image" and given.get("size", "small") == "small" else {}
    return _EXTRACTORS.get(kind, VectorExtractor), {**fitted, **given, **asdict(reading)}, reading.describe(space)
