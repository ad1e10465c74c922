"""The DTQN algorithm. ``DTQN._loop`` shows all of one step, and docs/architecture.md walks through it."""

import warnings
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback, TrainFreq
from stable_baselines3.common.utils import obs_as_tensor, should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.envs.masks import as_masks, masks_unasked
from sb3_dtqn.learning.actor import epsilon_greedy
from sb3_dtqn.learning.annealing import cycle_at, fade_weight_decay, horizon_at, reset_network
from sb3_dtqn.learning.environments import Environments, Step
from sb3_dtqn.learning.host import pieces, rows_of, without_padding
from sb3_dtqn.learning.model import Model
from sb3_dtqn.learning.requirements import buffer_arguments, has_own_buffer, keep_masks
from sb3_dtqn.learning.sampling import Sampler
from sb3_dtqn.learning.settings import warn_of_short_run
from sb3_dtqn.learning.td import preferences
from sb3_dtqn.nets.history import HistoryExtractor
from sb3_dtqn.sb3.episodes import cut_episodes
from sb3_dtqn.sb3.models import offline_updates, refresh_target
from sb3_dtqn.spaces import as_stored

_CALIBRATION_STEPS = 256


class DTQN(Model):
    """SB3's DQN with the usual improvements and a faster update. Each setting is also an attribute of the model.

    :param policy: ``"AutoPolicy"`` (a network that suits the observations),
        ``"CnnPolicy"`` (the small conv transformer, or any ``features_extractor_class``),
        ``"HistoryPolicy"`` (memory, under ``HistoryWrapper``), ``"MlpPolicy"`` or ``"MultiInputPolicy"``
    :param settings: all of DQN's arguments, and the others of :class:`DTQNSettings`. docs/reference.md lists them.
    """

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DTQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        unfinished = self.num_timesteps + total_timesteps == self._total_timesteps and not reset_num_timesteps
        resets = self._prepare(total_timesteps, reset_num_timesteps)
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        environments = self._open_environments(resets)
        rollout = self.n_envs * cast(TrainFreq, self.train_freq).frequency
        self.progress.begin_call(self.num_timesteps, total_timesteps, rollout, self._replay_steps, not unfinished)
        callback.on_training_start(locals(), globals())
        self._advance_schedules()
        self._learning = True
        try:
            with self.learner.threads():
                self._loop(environments, total_timesteps, callback, log_interval)
        except BaseException:
            environments.abandon_step()
            self._last_obs = None  # the environments may be a step ahead, so the next call starts fresh episodes
            raise
        finally:
            self._learning = False
        callback.on_training_end()
        if self.progress.steps > self.learning_starts:
            self._warn_of_few_rewards()
        self.learner.read_results(self)
        return self

    def _loop(self, environments: Environments, total: int, callback: BaseCallback, log_interval: int | None) -> None:
        """The training loop. As in SB3, a rollout is the ``train_freq`` steps after which updates are due."""
        while self.num_timesteps < total:
            callback.on_rollout_start()
            steps = episodes = 0
            while should_collect_more_steps(cast(TrainFreq, self.train_freq), steps, episodes):
                actions = self._act(environments)
                environments.step_async(actions)
                self._make_due_updates()  # overlaps with the step, if the environments are in other processes
                step = environments.step_wait()

                self.num_timesteps += self.n_envs
                steps += 1
                episodes += int(step.dones.sum())
                callback.update_locals(self._sb3_locals(environments, step, steps, episodes))
                try:
                    goes_on = callback.on_step()
                finally:  # the step is stored even if a callback stops training or raises
                    self._store(environments, step)
                    self._advance_schedules()
                self._refresh_target_when_due()
                self._log_episodes(step, log_interval)
                if not goes_on:
                    return
            callback.on_rollout_end()
            self._updates_due = self._updates_for(steps)
        self._make_due_updates()

    # Before the loop

    def _prepare(self, steps: int, reset_num_timesteps: bool) -> bool:
        """Prepares the parts for a call of ``learn``, and returns whether SB3 is about to reset the environments."""
        if reset_num_timesteps:
            self.progress.earlier_steps += self.num_timesteps
            if not self.progress.earlier_steps:
                warn_of_short_run(self, steps)
        if self.environments is not None and self.environments.reader.missed_a_reset:
            self._last_obs = None  # an evaluation has used the environments since, so this observation is stale
        self._study_logged_steps()
        resets = reset_num_timesteps or self._last_obs is None
        if resets:
            cut_episodes(self.replay_buffer)
            self.scale.start(self.n_envs)
        if resets or self.environments is None:
            self.actor.start(self.n_envs)
        return resets

    def _open_environments(self, were_reset: bool) -> Environments:
        if self.action_masking is None and not has_own_buffer(self.settings):
            self.action_masking = False
        earlier = self.environments
        self.environments = environments = Environments(
            cast(VecEnv, self.env), self._last_obs, self._last_original_obs, self.action_masking
        )
        if earlier is not None and not were_reset and not environments.reader.asks:
            environments.masks = earlier.masks  # these masks came in the last step's info, and can't be asked for
        if self.action_masking is False and environments.reader.offers_any(self._last_obs):
            warnings.warn(
                "The environment has action masks, but this agent has action_masking=False, or another class of replay "
                "buffer, and will try illegal actions too",
                stacklevel=3,
            )
        self._follow_masking(environments)
        return environments

    def _follow_masking(self, environments: Environments) -> None:
        """With ``action_masking=None``, turns masking on or off according to whether the first reset had masks."""
        if self.action_masking is None and environments.masking is not None:
            self.action_masking = environments.masking
            if self.action_masking:
                self._start_masking()

    def _start_masking(self) -> None:
        self.action_masking = True
        self.replay_buffer_kwargs = buffer_arguments(self.settings, self.learner.windows)
        keep_masks(self.replay_buffer)

    # The parts of a step

    def _act(self, environments: Environments) -> np.ndarray:
        warming_up = self.progress.is_warming_up
        observations, masks = environments.observations, environments.masks
        with self.learner.precision():
            actions = self.actor.act(observations, masks, self.exploration_rate, warming_up)
        if (legality := self.learner.legality) and masks is not None and legality.is_due(self._n_calls):
            observations = without_padding(self.policy, observations)
            rows = pieces(self.policy, self.n_envs, observations)[0]
            legality.test(obs_as_tensor(rows_of(observations, rows), self.device), self.actor.values[rows], masks[rows])
        return actions

    def _updates_for(self, rollout_steps: int) -> int:
        if not self.progress.may_update(self._replay_steps):
            return 0
        return self.gradient_steps if self.gradient_steps >= 0 else rollout_steps * self.n_envs

    @property
    def _replay_steps(self) -> int:
        return self.replay_buffer.size() * self.n_envs

    def _make_due_updates(self) -> None:
        due, self._updates_due = self._updates_due, 0
        if due:
            self._warn_of_few_rewards()
            self._anneal_network()
            self.train(gradient_steps=due, batch_size=self.batch_size)

    def _anneal_network(self) -> None:
        progress = self.progress
        if self.settings.annealing_cycles:
            fade_weight_decay(self.policy.optimizer, progress.steps)
        cycle, _ = cycle_at(self.settings.annealing_cycles, progress.annealed)
        if cycle > progress.cycle:
            progress.cycle = cycle
            if self._n_updates and progress.annealed < 1:
                reset_network(self.policy)

    def _sb3_locals(self, environments: Environments, step: Step, steps: int, episodes: int) -> dict[str, Any]:
        """The step's data, under the names that SB3's callbacks look up in ``locals``."""
        actions = self.actor.choices.as_actions(step.actions)
        return dict(
            env=self.env,
            replay_buffer=self.replay_buffer,
            actions=actions,
            buffer_actions=actions,
            new_obs=environments.observations,
            rewards=environments.rewards,
            dones=step.dones,
            infos=step.infos,
            num_collected_steps=steps,
            num_collected_episodes=episodes,
        )

    def _store(self, environments: Environments, step: Step) -> None:
        self._follow_masking(environments)
        masks = {} if step.masks is None else dict(masks=step.masks, next_masks=step.next_masks)
        self.replay_buffer.add(
            step.observations, step.next_observations, step.actions, step.rewards, step.dones, step.infos, **masks
        )
        if has_own_buffer(self.settings):
            self.replay_buffer.set_newest_gaps(self.actor.gaps)
        self._last_obs, self._last_original_obs = environments.observations, environments.original
        self._count_rewards(environments.rewards)
        self.scale.observe_ends(step.dones, step.terminated)
        self.actor.observe(environments.rewards, step.dones, self.progress.rate_remaining)

    def _advance_schedules(self) -> None:
        self._update_current_progress_remaining(self.num_timesteps, max(self._total_timesteps, 1))
        # The last rollout may overshoot, and a falling learning rate would go below zero.
        self._current_progress_remaining = max(self._current_progress_remaining, 0.0)
        self.progress.advance(self.num_timesteps, self._current_progress_remaining)
        self.exploration_rate = self.exploration_schedule(self.progress.exploration_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _refresh_target_when_due(self) -> None:
        self._n_calls += 1
        # The share makes the average lag as far behind as a periodically refreshed copy does on average.
        if self.settings.averaged_target:
            refresh_target(self, share=min(2 * self.n_envs / max(self.target_update_interval, 1), 1))
        elif self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            refresh_target(self)

    def _log_episodes(self, step: Step, log_interval: int | None) -> None:
        self._update_info_buffer(step.infos, step.dones)
        for _ in range(step.dones.sum()):
            self._episode_num += 1
            if log_interval is not None and self._episode_num % log_interval == 0:
                self.dump_logs()

    # Learning

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Makes ``gradient_steps`` updates. Outside ``learn``, it trains on whatever is in the replay buffer.

        Outside ``learn``, the learning rate runs through its whole schedule during this call, and the target network is
        refreshed after the same number of updates as it would be in ``learn``.
        """
        if not self._learning:
            self._study_logged_steps()
        if self._calibrating:
            self._calibrate()
        batch_size = batch_size or self.batch_size
        if self._learning:
            self._update(gradient_steps, batch_size, self.progress.rate_remaining)
        else:
            with self.learner.threads():
                for remaining in offline_updates(self, gradient_steps):
                    self._update(1, batch_size, remaining)

    def _update(self, gradient_steps: int, batch_size: int, remaining: float) -> None:
        sampler = Sampler(
            self.settings, self.scale, self.learner.windows, self._vec_normalize_env, self.learner.cuts_lists
        )
        horizon = horizon_at(self.settings, self.progress.annealed if self._learning else 1.0, self.learner.usual_error)
        sample = partial(sampler.sample, self.replay_buffer, batch_size, remaining, horizon)
        self.learner.train(self, sample, gradient_steps, self.lr_schedule(remaining))

    def _study_logged_steps(self) -> None:
        """For a model that has taken no step, infers the reward scale and masking from the steps in its buffer."""
        buffer, normalize = self.replay_buffer, self.get_vec_normalize_env()
        if self.progress.rewards_seen or self.num_timesteps or not buffer.size():
            return
        if self.action_masking is None and getattr(buffer, "keep_masks", False):
            self._start_masking()
        oldest_first = np.arange(buffer.pos - buffer.size(), buffer.pos)
        rewards = buffer.rewards[oldest_first].ravel()
        self._count_rewards(rewards if normalize is None else normalize.normalize_reward(rewards))
        self.scale.start(self.n_envs)
        for dones, timeouts in zip(buffer.dones[oldest_first] > 0, buffer.timeouts[oldest_first] > 0, strict=True):
            self.scale.observe_ends(dones, dones & ~timeouts)

    def _count_rewards(self, rewards: np.ndarray) -> None:
        self.progress.rewards_seen += int(np.count_nonzero(rewards))
        if self.learner.objective.scales_rewards:
            self.scale.observe(rewards)

    def _warn_of_few_rewards(self) -> None:
        """Warns if the warm-up ends without ``warm_up_rewards`` rewards, at half of the run or when the run stops."""
        if (seen := self.progress.rewards_seen) < self.settings.warm_up_rewards and not self._n_updates:
            warnings.warn(
                f"Random play found {seen} rewards in {self.progress.steps:,} steps, and the warm-up was waiting for "
                f"{self.settings.warm_up_rewards}. The agent has little to learn from. Train for longer, explore "
                "for longer with exploration_fraction=0.9, or reward steps on the way to the goal",
                stacklevel=2,
            )

    def _calibrate(self) -> None:
        """Fits a new HistoryPolicy's input scaling to the steps so far, and freezes it once there are enough."""
        online, target = self.q_net.features_extractor, self.q_net_target.features_extractor
        self._calibrating = isinstance(online, HistoryExtractor) and not online.tokenizers[0].calibrated
        if self._calibrating:
            windows = self.replay_buffer.sample(_CALIBRATION_STEPS).observations
            enough = self._replay_steps >= _CALIBRATION_STEPS
            for extractor in cast(list[Any], [online, target]):
                extractor.tokenizers[0].calibrate(windows, enough)

    # Playing

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Returns epsilon-greedy actions. Unlike in DQN, each observation of a batch explores independently.

        :param action_masks: the environment's mask of legal actions, or one for each observation of a batch. If it is
            left out, an agent that masks looks for it in the observation, or in the environment under SB3's
            ``evaluate_policy``. Failing that, the agent predicts the mask, and raises if its predictions are
            unreliable.
        """
        choices = self.actor.choices
        if action_masks is None and self.action_masking:
            action_masks = masks_unasked(observation, choices)
        observation = as_stored(self.observation_space, observation)
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("predict was given the (observation, info) that reset returns: give it the observation")
        self.policy.set_training_mode(False)
        batch, vectorized = self.policy.obs_to_tensor(observation)
        masks = None
        if action_masks is not None:
            masks = as_masks(
                action_masks, len(next(iter(batch.values())) if isinstance(batch, dict) else batch), choices
            )
        elif self.action_masking:
            masks = self._guess_masks(batch)
        with th.no_grad():
            values = preferences(self.q_net, batch, masks).numpy(force=True)
        if np.isnan(values).any():
            raise ValueError(f"The Q-values of this observation are NaN. Look for NaN or infinity in it: {observation}")
        rows, _ = epsilon_greedy(choices, values, masks, 0 if deterministic else self.exploration_rate)
        actions = choices.as_actions(rows)
        return actions if vectorized else actions[0], state

    def _guess_masks(self, observations: Any) -> np.ndarray | None:
        if self.learner.legality is not None:
            return self.learner.legality.guess(observations).numpy(force=True)
        warnings.warn(
            "This agent has learned nothing of which actions are legal, and predict wasn't told, so it may choose an "
            "illegal one: pass action_masks=env.action_masks(), or info['action_mask']",
            stacklevel=3,
        )
        return None
