"""Which actions are legal, from an environment's ``action_masks()``, its info or its observation."""

import operator
import warnings
from copy import deepcopy
from typing import Any, SupportsFloat

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, unwrap_vec_normalize

from sb3_dtqn.actions import Choices
from sb3_dtqn.envs.unseen import UnseenWrapper
from sb3_dtqn.envs.vector import WorkerVecEnv
from sb3_dtqn.sb3.playing import calling_loop

_METHOD, _FINAL = "action_masks", "final_action_masks"
NO_MASKS = (
    "This agent masks its actions, but the environment has no method action_masks(), and no action_mask in its "
    "observation or in the info of both reset and step. Give it one, with True for each action that is legal now, or "
    "pass action_masking=False"
)
_SOME_MASKS = (
    "The environment's info has an action_mask only some of the time, so the agent would take illegal actions at the "
    "others. Give one in the info of reset and of every step, with all True where all is legal, or pass "
    "action_masking=False"
)
MASK_KEYS = ("action_mask", "action_masks")


class FinalMasks(UnseenWrapper):
    """Puts the final state's action mask in the info when an episode is truncated, before a ``VecEnv`` resets it."""

    def action_masks(self) -> Any:
        masks = self.env.get_wrapper_attr(_METHOD)
        return masks() if callable(masks) else masks

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, _FINAL: deepcopy(self.action_masks())}
        return observation, reward, terminated, truncated, info


def with_mask_of(observation: Any, info: dict[str, Any]) -> dict[str, Any]:
    """Copies the observation's action mask into the info, for a wrapper that is about to restructure observations."""
    own = [key for key in MASK_KEYS if isinstance(observation, dict) and key in observation]
    return {**{key: deepcopy(observation[key]) for key in own}, **info}


def _has_method(env: VecEnv) -> bool:
    # With subprocesses, get_attr would pickle the method, and the whole environment with it.
    if isinstance(env.unwrapped, SubprocVecEnv | WorkerVecEnv):
        return env.has_attr(_METHOD)
    try:
        return all(map(callable, env.get_attr(_METHOD)))
    except Exception:  # a user's own VecEnv may return None for any attribute, or raise any error
        return False


def _as_mask(mask: Any, choices: Choices) -> np.ndarray | None:
    """One environment's mask as booleans (columns,), or None if it isn't one."""
    try:
        flat = choices.flat_mask(mask)
    except (LookupError, ValueError):  # the mask's structure doesn't match the action space
        return None
    fits = (
        mask is not None
        and flat.size == choices.n_columns
        and (flat.dtype == bool or ((flat == 0) | (flat == 1)).all())
    )
    return flat.astype(bool) if fits else None


def checked_mask(mask: Any, choices: Choices) -> np.ndarray:
    """The mask as booleans (columns,), from any form that ``Choices.flat_mask`` takes. Any other value raises."""
    if (flat := _as_mask(mask, choices)) is None:
        raise ValueError(
            f"An action mask must hold True or False for each of the {choices.n_columns} options of {choices.space}, "
            f"or be what that space's sample takes, not {mask!r}. If the environment has more actions than in "
            "training, give it to DTQN.load or load_agent. If that is no mask, pass action_masking=False"
        )
    return flat


def as_masks(masks: Any, n_envs: int, choices: Choices) -> np.ndarray:
    """Converts a batch of masks to booleans (n_envs, columns). With one environment, a bare mask is accepted too."""
    is_batch = isinstance(masks, np.ndarray | list | tuple) and len(masks) == n_envs
    if n_envs == 1 and not (is_batch and _as_mask(masks[0], choices) is not None):
        masks = [masks]
    elif not is_batch:
        raise ValueError(f"There must be an action mask for each of the {n_envs} observations, not {masks!r}")
    return _playable(np.stack([checked_mask(mask, choices) for mask in masks]), choices)


def _playable(rows: np.ndarray, choices: Choices) -> np.ndarray:
    playable = rows[:, choices.options].any(axis=-1)  # (n_envs, choices)
    if not playable.any(axis=-1).all():
        raise ValueError(
            f"No action is legal in environment {playable.any(axis=-1).argmin()}, though its episode hasn't ended. "
            "Return terminated=True in such a state, or allow an action that passes"
        )
    if not playable.all():
        env, choice = np.argwhere(~playable)[0]
        raise ValueError(
            f"No action is legal in environment {env}, since choice {choice} has no legal option. If that choice "
            "doesn't apply now, as for an item that isn't there, allow one of its options and ignore it in step"
        )
    return rows


def masks_in(holder: Any, choices: Choices, row: int | None = None) -> np.ndarray | None:
    """The mask in an info or an observation, or None if it has none. ``row`` selects one from a batch."""
    for key in MASK_KEYS if isinstance(holder, dict) else ():
        if (mask := holder.get(key)) is not None:
            return checked_mask(mask if row is None else mask[row], choices)
    return None


class MaskReader:
    """Finds the masks of a vector environment wherever it keeps them."""

    def __init__(self, env: VecEnv) -> None:
        self.env, self.choices, self.asks = env, Choices(env.action_space), _has_method(env)
        self.normalize, self.resets = unwrap_vec_normalize(env), list(env.unwrapped.reset_infos)

    @property
    def missed_a_reset(self) -> bool:
        """Whether other code, such as an evaluation, has reset the environment since this reader last noted a reset."""
        return not all(map(operator.is_, self.resets, self.env.unwrapped.reset_infos))

    def note_resets(self) -> None:
        self.resets = list(self.env.unwrapped.reset_infos)

    def offers_any(self, observations: Any) -> bool:
        holders = observations, *self.env.unwrapped.reset_infos
        return self.asks or any(key in holder for holder in holders if isinstance(holder, dict) for key in MASK_KEYS)

    def keep_final_masks(self) -> None:
        """Adds ``FinalMasks`` to the environments that run in this process."""
        if self.asks and isinstance(inner := self.env.unwrapped, DummyVecEnv):
            inner.envs = [each if isinstance(each, FinalMasks) else FinalMasks(each) for each in inner.envs]

    def find(self, observations: Any, infos: Any = None, dones: Any = None) -> np.ndarray | None:
        """The masks (n_envs, columns) after a reset, or after the step with these infos. None if there are none."""
        if self.asks:
            return as_masks(self.env.env_method(_METHOD), self.env.num_envs, self.choices)
        rows, self.resets = [], list(self.env.unwrapped.reset_infos)
        observations = observations if self.normalize is None else self.normalize.get_original_obs()
        for i, at_reset in enumerate(self.resets):
            mask = masks_in(at_reset if infos is None or dones[i] else infos[i], self.choices)
            rows.append(masks_in(observations, self.choices, i) if mask is None else mask)
        found = [row for row in rows if row is not None]
        if len(found) == len(rows):
            return _playable(np.stack(found), self.choices)
        if found:
            raise ValueError(_SOME_MASKS)
        return None

    def read(self, observations: Any, infos: Any = None, dones: Any = None) -> np.ndarray:
        """Like ``find``, but raises if there are no masks."""
        if (masks := self.find(observations, infos, dones)) is None:
            raise ValueError(NO_MASKS)
        return masks

    def check_none_in(self, infos: list[dict[str, Any]]) -> None:
        """Raises if a step's infos hold a mask. It is called for environments whose reset gave none."""
        if any(info.get(key) is not None for info in infos for key in MASK_KEYS):
            raise ValueError(_SOME_MASKS)

    def successors(self, before: np.ndarray, now: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        """The masks of the states that a step led to.

        After a truncation, ``now`` holds the next episode's first mask, so the final state's mask is looked up in the
        info. If it was lost, the mask in ``before`` is used instead.
        """
        masks = now.copy()
        for i in (i for i, info in enumerate(infos) if info.get("TimeLimit.truncated")):
            last: Any = infos[i].get("terminal_observation")
            if self.normalize is not None and isinstance(last, dict):
                original: Any = self.normalize.unnormalize_obs(last)
                last = {key: np.rint(part) for key, part in original.items()}
            holders = infos[i], last
            found = [masks_in(holder, self.choices) for holder in ({"action_mask": infos[i].get(_FINAL)}, *holders)]
            if (final := next((mask for mask in found if mask is not None), None)) is None:
                warnings.warn(
                    "The legal actions of an episode's last state were lost in the reset, so those of the state "
                    "before stand in for them. Wrap each environment in sb3_dtqn.envs.masks.FinalMasks to keep them",
                    stacklevel=2,
                )
            masks[i] = before[i] if final is None else final
        return masks


def has_masks(env: VecEnv) -> bool:
    """Whether the environment provides action masks. Finding out may reset the environment."""
    reader = MaskReader(env)
    return reader.asks or reader.offers_any(env.reset())


def masks_unasked(observations: Any, choices: Choices) -> Any:
    """Looks for masks when ``predict`` isn't given any, and returns None if it finds none.

    It reads them from the environment of a calling ``evaluate_policy`` or ``enjoy``, or else from the observations.
    """
    if loop := calling_loop():
        env, infos, dones = loop
        return MaskReader(env).read(observations, infos, dones)
    if isinstance(observations, list):
        each = [masks_unasked(observation, choices) for observation in observations]
        return each if each and all(mask is not None for mask in each) else None
    for mask in with_mask_of(observations, {}).values():
        if isinstance(mask, dict | tuple) or np.isin(mask, (0, 1, 2)).all():  # VecNormalize may have rescaled the mask
            return mask
    return None
