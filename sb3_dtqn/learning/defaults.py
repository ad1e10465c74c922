"""The defaults of ``DTQN("AutoPolicy", env)``. Like ``make_agent``, it uses the packaged ``default`` entry."""

from functools import cache
from typing import Any

import yaml
from stable_baselines3.common.utils import LinearSchedule

from sb3_dtqn.files import PACKAGED
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.replay.buffer import SequentialReplayBuffer


def falling_schedule(text: str) -> LinearSchedule:
    """Parses the zoo's ``lin_1e-3``. Unlike the zoo's own schedule, this one stops at zero when a run overshoots."""
    return LinearSchedule(float(text.removeprefix("lin_")), 0.0, 1.0)


@cache
def _default_entry() -> dict[str, Any]:
    settings = DTQNSettings.among(yaml.safe_load((PACKAGED / "dtqn.yml").read_bytes())["default"])
    return {**settings, "learning_rate": falling_schedule(settings["learning_rate"])}


def with_auto_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Fills in the settings that aren't given from the ``default`` entry, except where that would conflict."""
    defaults = dict(_default_entry())
    if given.get("loss", "hl_gauss") != "hl_gauss":
        defaults.update(value_range=None)
    if not issubclass(given.get("replay_buffer_class") or SequentialReplayBuffer, SequentialReplayBuffer):
        defaults.update(n_steps=1, prioritized_replay=False)
    return {**defaults, **given}


def without_auto_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Fills in ``DTQNSettings``' defaults explicitly, so that ``with_auto_defaults`` has nothing to add.

    This is for a config, which is complete as it stands. A stored config must not change when the packaged entry does.
    """
    return {**{name: DTQNSettings.model_fields[name].default for name in _default_entry()}, **given}
