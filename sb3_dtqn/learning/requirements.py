"""Derives the policy's and the replay buffer's arguments from ``DTQN``'s settings, and refuses what can't work."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dtqn.actions import Choices
from sb3_dtqn.checks import check_choice, check_limit, check_memory
from sb3_dtqn.envs.joystick import switches
from sb3_dtqn.envs.usable import check_not_normalised
from sb3_dtqn.learning.objectives import SWITCHABLE, Objective, make_objective
from sb3_dtqn.learning.settings import DTQNSettings
from sb3_dtqn.migrations.envs import without_unseen_lists
from sb3_dtqn.nets.guessing import referred_keys
from sb3_dtqn.nets.history import check_window
from sb3_dtqn.nets.policies import HistoryPolicy, QPolicy
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.sb3.rollouts import is_reshaped
from sb3_dtqn.spaces import MAX_CHANNELS, ListSpace, OneOfSpace, is_shiftable, is_sprites, parts_of, reads_alike

_LARGEST_BATCH, _MOST_OUTPUTS = 100_000, 250_000_000
_BATCH_SIZE = 128
_BATCH_SIZE_FOR_LISTS = 32  # each item costs about as much as a whole vector, and new steps teach more than replays


def suitable_batch_size(extractor: Any) -> int:
    """The batch size that ``batch_size="auto"`` stands for."""
    has_lists = any(each.varies or each.n_axes for each in getattr(extractor, "tokenizers", []))
    return _BATCH_SIZE_FOR_LISTS if has_lists else _BATCH_SIZE


def has_own_buffer(settings: DTQNSettings) -> bool:
    return issubclass(settings.replay_buffer_class, SequentialReplayBuffer)


def buffer_arguments(settings: DTQNSettings, windows: bool) -> dict[str, Any]:
    """The replay buffer's keywords, which make it store what the settings need, such as masks and lost lives."""
    kept = dict(keep_masks=settings.action_masking, keep_lives=settings.lost_life_value is not None)
    if not has_own_buffer(settings):
        if settings.prioritized_replay or settings.n_steps > 1:
            raise ValueError(
                "prioritized_replay and n_steps need SequentialReplayBuffer: "
                "leave replay_buffer_class out, or pass n_steps=1 and prioritized_replay=False"
            )
        if windows or any(kept.values()):
            raise ValueError(
                "HistoryPolicy, action_masking and lost_life_value need SequentialReplayBuffer: "
                "leave replay_buffer_class out"
            )
    elif misplaced := {"n_steps", "gamma"} & settings.replay_buffer_kwargs.keys():
        raise ValueError(f"Give {' and '.join(sorted(misplaced))} to DTQN itself, and not in replay_buffer_kwargs")
    return {**settings.replay_buffer_kwargs, **{name: True for name in kept if kept[name]}}


def policy_arguments(settings: DTQNSettings, policy: type, env: VecEnv | None) -> dict[str, Any]:
    """The policy's keywords, with the head that the settings ask for."""
    objective, given = make_objective(settings.loss, settings.value_range, settings.n_bins), settings.policy_kwargs
    for name in ("terminal_value", "lost_life_value"):
        if (value := getattr(settings, name)) and not objective.bounds[0] <= value <= objective.bounds[1]:
            raise ValueError(
                f"{name}={value} lies outside value_range={settings.value_range}, "
                f"and would be clipped: widen the range, or pass {name}=0"
            )
    head = dict(dueling=settings.dueling, head=None if objective in SWITCHABLE.values() else objective)
    if settings.action_parts is not None and settings.dueling:
        head["action_parts"] = _parts_of_actions(settings, env)
    if settings.habit_noise:
        head["habit"] = True
    # Loading gives two copies of a user's objective, which needn't compare equal.
    compared = head.keys() - ({"head"} if isinstance(settings.loss, Objective) else set())
    if any(given.get(name, head[name]) != head[name] for name in compared):
        raise ValueError(
            f"dueling, loss, value_range and action_parts ask for the head {head}, but the policy has {given}"
        )
    if issubclass(policy, QPolicy):
        return {**given, **head}
    if any(head.values()):
        raise ValueError(
            f"dueling and loss={settings.loss!r} need one of DTQN's policies, not {policy}: "
            "name the policy with a string, or pass dueling=False and loss='huber'"
        )
    return given


def may_have_choices(settings: DTQNSettings, policy: type) -> bool:
    """Whether a ``ChoiceNetwork`` may be used. An older agent has ``choices=False``, and so keeps its own head."""
    is_ours = issubclass(policy, QPolicy) and not issubclass(policy, HistoryPolicy)
    is_older = settings.policy_kwargs.get("choices") is False
    return is_ours and bool(settings.dueling) and settings.action_parts is None and not is_older


def with_choices(settings: DTQNSettings, policy: type, actions: spaces.Space) -> dict[str, Any]:
    """The policy's keywords, with ``choices`` added for a ``ChoiceNetwork`` if actions pick or have several choices."""
    given, sizes = settings.policy_kwargs, Choices(actions).sizes.tolist()
    is_wanted = may_have_choices(settings, policy) and (given.get("picks") or len(sizes) > 1)
    return {"choices": sizes, **given} if is_wanted else given


def _parts_of_actions(settings: DTQNSettings, env: VecEnv | None) -> Any:
    if not isinstance(settings.action_parts, str):
        return np.array(settings.action_parts, dtype=object).tolist()  # the form that a saved model restores
    check_choice("action_parts", settings.action_parts, ["joystick"])
    if "action_parts" in settings.policy_kwargs:  # a saved model has them, and may be loaded without its game
        return settings.policy_kwargs["action_parts"]
    if env is None or not env.has_attr("get_action_meanings"):
        raise ValueError("action_parts='joystick' needs an Atari game: pass action_parts=None, or your own rows")
    closed = switches(env.env_method("get_action_meanings", indices=0)[0])
    return closed[:, closed.any(axis=0)].astype(int).tolist()


def check_actions(settings: DTQNSettings, space: spaces.Space, policy: type) -> None:
    if isinstance(space, spaces.Discrete):
        return
    if Choices(space).row_space is not space and not has_own_buffer(settings):
        raise ValueError(f"SB3's buffers can't store actions of {space}: leave replay_buffer_class out")
    if not issubclass(policy, QPolicy) or settings.action_parts is not None:
        raise ValueError(f"Several choices at once, {space}, need one of DTQN's policies and no action_parts")


def check_observations(settings: DTQNSettings, space: spaces.Space, env: VecEnv | None, windows: bool) -> None:
    check_not_normalised(env)
    normalize = None if env is None else unwrap_vec_normalize(env)
    if normalize is not None and normalize.norm_obs and is_reshaped(normalize, space) and not has_own_buffer(settings):
        raise ValueError(
            f"{settings.replay_buffer_class.__name__} can't normalise observations that are stacked outside "
            "VecNormalize: make that the outermost wrapper, or use SequentialReplayBuffer"
        )
    if settings.random_shift and not is_shiftable(space):
        given = "HistoryPolicy's windows" if windows else "sprites" if is_sprites(space) else space
        raise ValueError(
            f"random_shift needs uint8 images of up to {MAX_CHANNELS} channels, not {given}: pass random_shift=0"
            + ", or use dtqn/conv for pixels" * is_sprites(space)
        )
    if windows:
        check_window(space)
        if normalize is not None and normalize.norm_obs:
            raise ValueError("HistoryPolicy scales its own inputs: give VecNormalize norm_obs=False")


def check_batch_size(settings: DTQNSettings, observations: spaces.Space, actions: spaces.Space) -> None:
    """Refuses a batch that is too large. Call it before building the network: 100,000 actions take gigabytes."""
    size = _BATCH_SIZE if settings.batch_size == "auto" else settings.batch_size
    check_memory(f"batch_size={size}", 4 * size * _least_numbers(observations))
    check_limit("batch_size", size, _LARGEST_BATCH, 20_000 * size)
    n_options, head = Choices(actions).n_columns, make_objective(settings.loss, settings.value_range, settings.n_bins)
    n_outputs = size * n_options * (1 if settings.policy_kwargs.get("choices") else head.n_outputs)
    if n_outputs > _MOST_OUTPUTS:
        raise ValueError(
            f"With {n_options:,} actions and batch_size={size}, an update would compute {n_outputs:,} outputs, and the "
            f"limit is {_MOST_OUTPUTS:,}. Split the action into several choices, as a MultiDiscrete, or lower "
            "batch_size or n_bins"
        )


def _least_numbers(space: spaces.Space) -> int:
    """The fewest numbers in one observation of a batch. A list counts as one row, since its padding is cut."""
    parts = parts_of(space).values()
    return sum(part.shape[1] if isinstance(part, ListSpace) else spaces.flatdim(part) for part in parts)


def keep_masks(buffer: SequentialReplayBuffer) -> None:
    """Makes an empty buffer store masks, for when they turn up only after the buffer was made."""
    if not buffer.keep_masks:
        if buffer.size():
            raise ValueError(
                "The environment has action masks, and the steps in the replay buffer were stored without: "
                "make the agent with action_masking=True, or with False to ignore them"
            )
        buffer.keep_masks = True
        buffer.reset()


def fitted_to_lists(path: Any, env: VecEnv) -> tuple[VecEnv, dict[str, Any]]:
    """Returns the environment to load a saved model with, and those of its spaces that replace the saved ones.

    A model can run on lists of another length, since no weight depends on a list's length.
    """
    parts = parts_of(env.observation_space)
    if not any(isinstance(part, ListSpace | OneOfSpace) for part in parts.values()):
        return env, {}
    saved: Any = load_from_zip_file(path, device="cpu")[0]
    env = without_unseen_lists(env, parts_of(saved["observation_space"]))
    taken = (
        {"observation_space": env.observation_space}
        if reads_alike(env.observation_space, saved["observation_space"])
        else {}
    )
    referred = referred_keys(saved["policy_kwargs"].get("picks"), parts)
    if any(isinstance(parts[key], ListSpace) for key in referred) and not saved.get("habit_noise"):
        taken["action_space"] = env.action_space
    return env, taken
