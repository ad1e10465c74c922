"""Sampling: trajectories from the step store, as an SB3 replay buffer."""

import sys
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn.actions import Choices, is_discrete
from sb3_dtqn.checks import check_count, check_flag, check_format, check_fraction, check_memory, check_number
from sb3_dtqn.envs.masks import MASK_KEYS, masks_in
from sb3_dtqn.replay.priorities import Priorities
from sb3_dtqn.replay.snapshot import PickledChunk
from sb3_dtqn.replay.store import Chunk, Observations, StepStore
from sb3_dtqn.replay.trajectories import SequenceSamples, Trajectories, n_step_returns
from sb3_dtqn.replay.windows import WindowStore, padded
from sb3_dtqn.sb3.buffers import adopt_owner, find_owner
from sb3_dtqn.sb3.rollouts import is_reshaped
from sb3_dtqn.spaces import as_stored, parts_of, window_length

FORMAT = 2  # format 1 stored lists with their padding
_LARGEST_COPY = 2**30  # the most bytes to decompress when `observations` or `next_observations` is read


class SequentialReplayBuffer(ReplayBuffer):
    """A ``replay_buffer_class`` that keeps each frame once, compressed without loss, in memory-mapped files.

    The arguments after ``optimize_memory_usage`` go in the model's ``replay_buffer_kwargs``.

    :param buffer_size: how many transitions to hold, over all environments
    :param optimize_memory_usage: has no effect, since frames are always shared
    :param handle_timeout_termination: bootstrap from the last state of an episode cut by a time limit
    :param n_steps: the length of the returns that ``sample`` gives; by default the model's ``n_steps``
    :param gamma: the discount within those returns; by default the model's ``gamma``
    :param folder: where the working files go; by default the system's temporary folder.
        They are deleted with the buffer, and nothing else in the folder is touched.
    :param keep_masks: store each step's action masks. ``DTQN`` sets it for ``action_masking``.
    :param keep_lives: store which steps lost a life. ``DTQN`` sets it for ``lost_life_value``.
    """

    takes_reshaped = True  # accepts observations stacked outside VecNormalize, and stores them as the policy saw them
    looks_for_masks = False  # if true, ``keep_masks`` turns on when the first step added comes with masks

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int | None = None,
        gamma: float | None = None,
        folder: str | Path | None = None,
        keep_masks: bool = False,
        keep_lives: bool = False,
    ) -> None:
        check_number("buffer_size", buffer_size, 1, sys.maxsize)
        check_count("n_envs", n_envs)
        check_flag("optimize_memory_usage", optimize_memory_usage)
        check_flag("handle_timeout_termination", handle_timeout_termination)
        check_flag("keep_masks", keep_masks)
        check_flag("keep_lives", keep_lives)
        # ReplayBuffer's constructor would allocate the arrays that this class is here to avoid.
        self.row_space = Choices(action_space).row_space if is_discrete(action_space) else action_space
        BaseBuffer.__init__(self, max(int(buffer_size) // n_envs, 1), observation_space, self.row_space, device, n_envs)
        self.action_space = action_space
        model = adopt_owner()
        self.n_steps = n_steps if n_steps is not None else model.n_steps if model else 1
        self.gamma = gamma if gamma is not None else model.gamma if model else 0.99
        check_count("n_steps", self.n_steps)
        check_memory(f"n_steps={self.n_steps}", 1000 * int(self.n_steps))  # to draw a batch of 32
        check_fraction("gamma", self.gamma)
        if model and model.n_steps not in (1, self.n_steps):
            raise ValueError(
                f"The model has n_steps={model.n_steps} but its replay_buffer_kwargs say {n_steps}: give only one"
            )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.folder = None if folder is None else Path(folder).expanduser()
        self.keep_masks, self.keep_lives = keep_masks, keep_lives
        self.reset()

    def reset(self) -> None:
        super().reset()
        space = self.observation_space
        action = np.dtype(self._maybe_cast_dtype(self.row_space.dtype)), (self.action_dim,)
        keys = parts_of(space)
        store = WindowStore if window_length(space) else StepStore
        extras: list[tuple] = [("lost_life", "?")] if self.keep_lives else []
        if self.keep_masks:
            bits = "u1", ((self.choices.n_columns + 7) // 8,)  # one for each action
            extras += [("masks", *bits), ("next_masks", *bits)]
        self.store = store(self.buffer_size, self.n_envs, keys, action, self.folder, extras)
        self.priorities: Priorities | None = None  # made by the first prioritized draw
        # How far each step's action trailed the best one when it was last measured, and inf until then.
        self.gaps = np.full((self.buffer_size, self.n_envs), np.inf, np.float32)
        self.is_new = np.zeros(self.gaps.shape, bool)  # from ``add`` until an update has learned from the step

    @cached_property
    def choices(self) -> Choices:
        return Choices(self.action_space)

    @property
    def nbytes(self) -> int:
        """Bytes in use, in memory and on disk together."""
        priorities = self.priorities.values.nbytes if self.priorities else 0
        return self.store.nbytes + self.gaps.nbytes + self.is_new.nbytes + priorities

    def __getattr__(self, name: str) -> Any:
        """Rebuilds the arrays of SB3's buffer on demand, as read-only copies of shape (buffer_size, n_envs, ...)."""
        if name not in ReplayBuffer.__annotations__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        slots, envs = np.divmod(np.arange(self.size() * self.n_envs), self.n_envs)
        steps, get = self._runs(slots, envs, 1)[0][:, 0], self.store.get

        def array(values: Any) -> Any:
            if isinstance(values, dict):
                return {key: array(value) for key, value in values.items()}
            result = np.zeros((self.buffer_size, self.n_envs, *values.shape[1:]), values.dtype)
            result[slots, envs], result.flags.writeable = values, False
            return result

        if name.endswith("observations"):
            each = self.store.length * sum(layout.nbytes for layout in self.store.layouts.values())
            if each * self.buffer_size * self.n_envs > _LARGEST_COPY:
                raise AttributeError(f"{name} would take over 1 GB as an array: use sample() or sample_sequences()")
            return array(self._states(steps, steps, envs, None)[name])
        if name == "timeouts":
            return array((get("done", steps, envs) & ~get("terminal", steps, envs)).astype(np.float32))
        return array(get(name[:-1], steps, envs).astype(np.float32) if name == "dones" else get(name[:-1], steps, envs))

    def add(
        self,
        obs: np.ndarray | Observations,
        next_obs: np.ndarray | Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        masks: np.ndarray | None = None,
        next_masks: np.ndarray | None = None,
    ) -> None:
        """Adds a step, as SB3's buffer does.

        If masks (n_envs, actions) are kept but not given, they are looked for in the step's observations and infos.
        """
        if len(infos) != self.n_envs:
            raise ValueError(
                f"This buffer takes a step of each of its n_envs={self.n_envs} environments at once, and a list of "
                f"their infos, but got {len(infos)}. To add single steps, make the agent with n_envs=1"
            )
        if self.row_space is not self.action_space:
            action = self.choices.as_rows(action)
        done = np.asarray(done, bool)
        cut = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        extras: dict[str, Any] = {}
        if self.keep_lives:
            extras["lost_life"] = [info.get("lost_life", False) for info in infos]
        obs, next_obs = self._as_stored(obs), self._as_stored(next_obs)
        if self.looks_for_masks and not (self.keep_masks or self.size()) and {*obs, *infos[0]} & {*MASK_KEYS}:
            self.keep_masks = True
            self.reset()
        if self.keep_masks:
            if masks is None or next_masks is None:
                masks, next_masks = self._logged_masks(obs, next_obs, np.reshape(action, (self.n_envs, -1)), infos)
            extras.update(masks=np.packbits(masks, axis=1), next_masks=np.packbits(next_masks, axis=1))
        self.store.append(
            obs,
            next_obs,
            action=np.reshape(action, (self.n_envs, self.action_dim)),
            reward=reward,
            terminal=done & ~cut if self.handle_timeout_termination else done,
            done=done,
            **extras,
        )
        self.gaps[self.pos], self.is_new[self.pos] = np.inf, True
        if self.priorities:
            self.priorities.set(self.pos * self.n_envs + np.arange(self.n_envs), self.priorities.largest)
        self._follow_store()

    def _as_stored(self, observations: Any) -> Observations:
        """Converts observations to their stored form. A user's own steps may have raw lists, or channels last."""
        given = as_stored(self.observation_space, observations)
        parts = dict(given) if isinstance(self.observation_space, spaces.Dict) else {"": given}
        for key, space in parts_of(self.observation_space).items():
            if len(space.shape or ()) == 3 and np.shape(parts[key])[-3:] != space.shape:
                parts[key] = maybe_transpose(np.asarray(parts[key]), space)
        return parts

    def _logged_masks(self, obs: Any, next_obs: Any, actions: np.ndarray, infos: list[dict[str, Any]]) -> Any:
        """Finds the masks before and after a step that was added without them: (2, n_envs, actions)."""
        choices, last = self.choices, (self.store.end - 1) % self.store.capacity
        before, after = masks = np.zeros((2, self.n_envs, choices.n_columns), bool)
        for i, info in enumerate(infos):
            row = i if self.n_envs > 1 else None
            found = masks_in(obs, choices, row)
            if found is None and self.store.end and not self.store.columns["done"][last, i]:
                found = np.unpackbits(self.store.columns["next_masks"][last, i], count=choices.n_columns)
            before[i] = False if found is None else found
            # The action taken was legal. If no mask is known it is the only legal one, so that its gap is zero.
            before[i, choices.columns(actions[i])] = True
            found = masks_in(info, choices)
            if found is None:
                found = masks_in(next_obs, choices, row)
            after[i] = True if found is None else found
        return masks

    def _follow_store(self) -> None:
        self.pos, self.full = self.store.end % self.buffer_size, self.store.end >= self.buffer_size

    def sample_trajectories(
        self,
        batch_size: int,
        n_steps: int,
        beta: float | None = None,
        env: VecNormalize | None = None,
        every_step: bool = False,
        tolerance: float | None = None,
        cut_lists: bool = False,
    ) -> Trajectories:
        """Draws runs of up to ``n_steps`` steps. ``sample`` and ``sample_prioritized`` convert these to SB3's format.

        :param beta: None draws uniformly. A number from 0 to 1 draws by priority, and says how fully the importance
            weights undo the bias.
        :param env: normalises observations and rewards
        :param every_step: under ``HistoryWrapper``, learn from each step of the window, not only the newest
        :param tolerance: a run stops before a step whose gap is larger than this, or hasn't been measured
        :param cut_lists: pad lists only to the longest in the batch
        """
        if beta is None:
            return self._trajectories(*self._draw(batch_size), n_steps, env, every_step, tolerance, cut_lists)
        self._check_filled()
        indices, probabilities = self._get_priorities().draw(batch_size)
        weights = ((probabilities.min() / probabilities) ** beta).astype(np.float32)
        slots, envs = np.divmod(indices, self.n_envs)
        return self._trajectories(slots, envs, n_steps, env, every_step, tolerance, cut_lists)._replace(weights=weights)

    def _trajectories(
        self,
        slots: np.ndarray,
        envs: np.ndarray,
        n_steps: int,
        env: VecNormalize | None,
        every_step: bool = False,
        tolerance: float | None = None,
        cut_lists: bool = False,
    ) -> Trajectories:
        past = window_length(self.observation_space) - 1 if every_step else 0
        if past < 0:
            raise ValueError("every_step needs an environment under HistoryWrapper")
        onward, within = self._runs(slots, envs, n_steps)
        first = onward[:, 0]
        steps, gaps = first[:, None] + np.arange(-past, n_steps), None
        if tolerance is not None:
            gaps = self.gaps[steps % self.buffer_size, envs[:, None]]
            gaps[~(gaps <= tolerance) | (steps < self.store.end - self.size())] = np.inf
            within[:, 1:] &= np.logical_and.accumulate(gaps[:, past + 1 :] < np.inf, axis=1)
        lengths = within.sum(axis=1)
        last = first + lengths - 1
        return Trajectories(
            **self._states(first, last, envs, env, cut_lists),
            actions=self.store.get("action", steps[:, : past + 1], envs[:, None]),
            rewards=self._normalize_reward(self.store.get("reward", steps, envs[:, None]), env),
            lengths=lengths,
            terminal=self.store.get("terminal", last, envs),
            indices=slots * self.n_envs + envs,
            next_masks=self._masks("next_masks", steps, envs) if self.keep_masks else None,
            masks=self._masks("masks", steps[:, : past + 1], envs) if self.keep_masks else None,
            lost_life=self.store.get("lost_life", last, envs) if self.keep_lives else None,
            gaps=gaps,
            is_new=self.is_new[slots, envs],
        )

    def _masks(self, column: str, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        bits = self.store.get(column, steps, envs[:, None])
        return np.unpackbits(bits, axis=-1, count=self.choices.n_columns).view(bool)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Transitions drawn uniformly; with ``n_steps`` above 1, returns that stop at an episode's end."""
        return self._transitions(self.sample_trajectories(batch_size, self.n_steps, None, env))

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        envs = np.random.randint(0, self.n_envs, len(batch_inds))
        return self._transitions(self._trajectories(batch_inds, envs, self.n_steps, env))

    def sample_sequences(self, batch_size: int, length: int, env: VecNormalize | None = None) -> SequenceSamples:
        """Runs of up to ``length`` steps from uniformly drawn starts. None crosses into another episode.

        :param env: normalises observations and rewards, as in ``sample``
        """
        check_count("length", length)
        slots, envs = self._draw(batch_size)
        steps, mask = self._runs(slots, envs, length)
        steps, envs = steps[mask], np.broadcast_to(envs[:, None], mask.shape)[mask]

        def field(values: Any) -> Any:
            if isinstance(values, dict):
                return {key: field(value) for key, value in values.items()}
            return self._tensors(padded(values, mask))

        return SequenceSamples(
            **field(self._states(steps, steps, envs, env)),
            actions=field(self.store.get("action", steps, envs)),
            rewards=field(self._normalize_reward(self.store.get("reward", steps, envs), env)[:, None]),
            dones=field(self.store.get("terminal", steps, envs)[:, None].astype(np.float32)),
            mask=self._tensors(mask),
        )

    def sample_prioritized(
        self, batch_size: int, beta: float, env: VecNormalize | None = None
    ) -> tuple[ReplayBufferSamples, th.Tensor, np.ndarray]:
        """Transitions drawn in proportion to their priority. A new one has the largest priority seen so far.

        :param beta: how fully the weights undo the bias of the draw, from 0 to 1
        :return: the transitions, their importance weights (batch,) with the largest at 1,
            and their indices for ``set_priorities``
        """
        drawn = self.sample_trajectories(batch_size, self.n_steps, beta, env)
        return self._transitions(drawn), self._tensors(drawn.weights), np.asarray(drawn.indices)

    def set_priorities(self, indices: np.ndarray, priorities: np.ndarray) -> None:
        if not np.all(np.isfinite(priorities) & (priorities > 0)):
            raise ValueError(f"Priorities must be positive and finite, not {priorities}")
        self._get_priorities().set(indices, priorities)

    def set_gaps(self, indices: np.ndarray, gaps: np.ndarray) -> None:
        """Stores how far these steps' actions trail the best ones by the current Q-values, and clears ``is_new``."""
        self.gaps.reshape(-1)[indices] = gaps
        self.is_new.reshape(-1)[indices] = False

    def set_newest_gaps(self, gaps: np.ndarray) -> None:
        self.gaps[self.pos - 1] = gaps

    def _get_priorities(self) -> Priorities:
        if self.priorities is None:
            self.priorities = Priorities(self.buffer_size * self.n_envs)
            self.priorities.set(np.arange(self.size() * self.n_envs), 1.0)
        return self.priorities

    def _check_filled(self) -> None:
        if not self.size():
            raise ValueError("The replay buffer is empty: add a transition before sampling")

    def _draw(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Slots and environments, drawn as SB3 draws them."""
        self._check_filled()
        return np.random.randint(0, self.size(), n), np.random.randint(0, self.n_envs, n)

    def _runs(self, slots: np.ndarray, envs: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The step numbers (batch, length) onward from each slot, and which of them stay in its episode."""
        oldest = self.store.end - self.size()
        first = oldest + (slots - oldest) % self.buffer_size
        steps = first[:, None] + np.arange(length)
        valid = self.store.get("follows", steps, envs[:, None]) & (steps < self.store.end)
        valid[:, 0] = True
        return steps, np.logical_and.accumulate(valid, axis=1)

    def _transitions(self, drawn: Trajectories) -> Any:
        returns = n_step_returns(drawn, self.gamma)
        states = dict(observations=drawn.observations, next_observations=drawn.next_observations)
        samples = DictReplayBufferSamples if isinstance(self.observation_space, spaces.Dict) else ReplayBufferSamples
        fields = dict(**states, actions=drawn.actions[:, 0], dones=returns.dones, rewards=returns.rewards)
        return samples(
            **self._tensors(fields), discounts=self._tensors(returns.discounts) if self.n_steps > 1 else None
        )

    def _states(
        self, first: np.ndarray, last: np.ndarray, envs: np.ndarray, env: VecNormalize | None, cut_lists: bool = False
    ) -> dict[str, Any]:
        is_dict = isinstance(self.observation_space, spaces.Dict)
        env = None if is_reshaped(env, self.observation_space) else env
        both = self.store.observations(first, last, envs, cut_lists)
        sides = zip(("observations", "next_observations"), both, strict=True)
        return {name: self._normalize_obs(values if is_dict else values[""], env) for name, values in sides}

    def _tensors(self, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: self._tensors(value) for key, value in values.items()}
        return self.to_torch(values, copy=False)

    def restore(self, chunk: Chunk) -> None:
        """Adds a chunk from ``store.chunks()`` of a buffer with the same settings."""
        self.store.extend(chunk)
        self._follow_store()

    def settings(self) -> dict[str, Any]:
        """What ``from_settings`` needs to make an empty buffer like this one."""
        return dict(
            format=FORMAT,
            buffer_size=self.buffer_size * self.n_envs,
            observation_space=self.observation_space,
            action_space=self.action_space,
            n_envs=self.n_envs,
            handle_timeout_termination=self.handle_timeout_termination,
            n_steps=self.n_steps,
            gamma=self.gamma,
            folder=self.folder and str(self.folder),
            **{name: True for name in ("keep_masks", "keep_lives") if getattr(self, name)},
        )

    @classmethod
    def from_settings(
        cls, settings: dict[str, Any], model: OffPolicyAlgorithm | None = None
    ) -> "SequentialReplayBuffer":
        """Makes an empty buffer for saved steps. The loading model, if any, decides n_steps, gamma and the folder."""
        settings = dict(settings)
        check_format("This replay buffer", settings.pop("format"), FORMAT)
        if model := model or find_owner("load_replay_buffer"):
            own: Any = model.replay_buffer if isinstance(model.replay_buffer, cls) else model
            settings.update(n_steps=own.n_steps, gamma=own.gamma, folder=getattr(own, "folder", None))
        elif settings["folder"] and not Path(settings["folder"]).is_dir():
            warnings.warn(
                f"The buffer's folder {settings['folder']} isn't here: using the temporary folder", stacklevel=2
            )
            settings["folder"] = None
        buffer = cls(**settings)
        if model and model.replay_buffer is not None:
            check_fit(buffer, model.replay_buffer)
        return buffer

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A self-contained snapshot, which is what ``save_replay_buffer`` writes."""
        chunks = [PickledChunk(self, chunk) for chunk in self.store.chunks()]
        return type(self).from_settings, (self.settings(),), (chunks, self.priorities)

    def __setstate__(self, state: tuple[list[None], Priorities | None]) -> None:
        _, self.priorities = state  # each chunk restored itself as it was read


def check_fit(loaded: ReplayBuffer, own: ReplayBuffer) -> None:
    """Raises unless a saved buffer can replace the one that a model made for itself."""
    if loaded.n_envs != own.n_envs:
        raise ValueError(
            f"This replay buffer was filled with n_envs={loaded.n_envs}, and the model has {own.n_envs} environments: "
            f"give it {loaded.n_envs}, or leave the buffer out"
        )
    for column, setting in dict(keep_lives="lost_life_value", keep_masks="action_masking").items():
        if getattr(own, column, False) and not getattr(loaded, column, False):
            raise ValueError(
                f"This replay buffer was filled without {setting}, so it lacks what that needs: leave the buffer out, "
                f"or pass {setting}={None if column == 'keep_lives' else False}"
            )
