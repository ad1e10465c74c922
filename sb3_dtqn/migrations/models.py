"""Upgrades models and agents of older formats: fills in what they lack, and keeps the meaning of their settings."""

from collections.abc import Collection, Mapping
from pkgutil import resolve_name
from typing import Any

from gymnasium.spaces import Discrete

SQUASHED = "squashed"  # the ``value_range`` of a network that was trained under format 1's "auto"
UNPADDED = "unpadded"  # a third item in ``value_range``: the bins stop at its two ends, as before format 3


def is_unpadded(value_range: Any) -> bool:
    return isinstance(value_range, list | tuple) and len(value_range) == 3 and value_range[2] == UNPADDED


def with_older_head(policy_kwargs: Mapping[str, Any] | None, action_space: Any = None) -> dict[str, Any]:
    """Selects the head that picks and several choices had before format 3: one per option, not ``ChoiceNetwork``."""
    given = dict(policy_kwargs or {})
    return {**given, "choices": False} if given.get("picks") or not isinstance(action_space, Discrete) else given


def upgrade_agent_settings(settings: dict[str, Any], version: int) -> dict[str, Any]:
    value_range = settings.get("value_range")
    if version < 2 and value_range == "auto":
        return {**settings, "value_range": SQUASHED}
    if version < 3 and isinstance(value_range, list):
        return {**settings, "value_range": [*value_range, UNPADDED]}
    return settings


def own_value_range(asked: Any, stored: Any) -> Any:
    """Returns the ``value_range`` to use for a stored network, given the one that the user asked for.

    If that is the range that the network was trained with, the stored form is kept, so its outputs keep their meaning.
    """
    if isinstance(asked, str):
        return SQUASHED if (asked, stored) == ("auto", SQUASHED) else asked
    return stored if is_unpadded(stored) and asked is not None and list(asked) == list(stored[:2]) else asked


def upgrade_policy_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Converts format 1's ``histogram`` argument, which was three numbers, to an ``HLGauss`` head."""
    arguments = dict(arguments)
    if bins := arguments.pop("histogram", None):
        arguments["head"] = resolve_name("sb3_dtqn.learning.objectives:HLGauss")(*bins)
    return arguments


def upgrade_model(model: dict[str, Any]) -> None:
    """Upgrades, in place, the attributes of a ``DTQN`` that has just been loaded."""
    model["policy_kwargs"] = upgrade_policy_arguments(model["policy_kwargs"])
    head = model["policy_kwargs"].get("head")
    if type(head).__name__ == "SquashedHLGauss":
        model["value_range"] = own_value_range(model["value_range"], SQUASHED)
    elif type(head).__name__ == "HLGauss":
        model["value_range"] = own_value_range(model["value_range"], (head.low, head.high, UNPADDED))
    if model["format_version"] < 2:
        _upgrade_from_format_1(model)
    if model["format_version"] < 3:
        _upgrade_from_format_2(model)


def _upgrade_from_format_2(model: dict[str, Any]) -> None:
    if resolve_name("sb3_dtqn.nets.policies:QPolicy") in model["policy_class"].__mro__:
        model["policy_kwargs"] = with_older_head(model["policy_kwargs"], model["action_space"])
    if "reward_sizes" in model:  # format 2 didn't track episode lengths, so a reward offset wouldn't be safe
        model["reward_sizes"]["lengths_differ"] = True
    model["waited_steps"] = min(round(model.pop("waited", 0) * model["_total_timesteps"]), model["num_timesteps"])
    if model.pop("knows_the_game", False):  # it began from an agent's file, and so had no random warm-up
        model["earlier_steps"] = model["learning_starts"]
    if (starts := model["_last_episode_starts"]) is not None:  # `load` has replaced n_envs by now
        model["paced_envs"] = len(starts)


def _upgrade_from_format_1(model: dict[str, Any]) -> None:
    model["action_masking"] = bool(model["action_masking"])  # format 1 never turned masking on by itself
    if "reward_count" in model:  # format 1 capped no reward's size, and these values give the same reward unit
        count, total, largest = (model.pop(f"reward_{name}") for name in ("count", "total", "largest"))
        kept = min(4, count)
        model["reward_sizes"] = dict(count=count, largest=[largest] * kept, rest=total - kept * largest)
    # In format 1, our buffer's keywords could override the model's n_steps and gamma.
    if model["replay_buffer_class"].__module__.startswith("sb3_dtqn."):
        model["n_steps"] = model["replay_buffer_kwargs"].pop("n_steps", None) or model["n_steps"]
        if (gamma := model["replay_buffer_kwargs"].pop("gamma", None)) is not None and model["n_steps"] > 1:
            model["gamma"] = gamma


def recipe_for_pixels(saved: Mapping[str, Any]) -> str:
    """The config that suits a model that sees Atari's pixels, given its zip's attributes or its agent's settings."""
    clipped_rewards = "format_version" in saved and "habit_noise" not in saved
    return "dtqn/first-release" if clipped_rewards else "dtqn/conv"


def rename_weights(stored: dict[str, Any], wanted: Collection[str]) -> None:
    """Renames a tokenizer's weights in place, from older names to the ``wanted`` ones, which contain ``tokenizers``."""
    for name in set(wanted) - stored.keys():
        extractor, found, rest = name.partition("tokenizers.")
        within = rest.partition(".")[2]
        for old in (f"parts.{rest}", f"tokenizer.{within}", f"tokenizer.{within.removeprefix('module.')}", within):
            if found and extractor + old in stored:
                stored[name] = stored.pop(extractor + old)
                break
