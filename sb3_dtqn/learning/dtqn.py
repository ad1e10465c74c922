"""The DTQN algorithm."""

from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, ReplayBufferSamples, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.checks import check_choice, check_count, check_format, check_fraction
from sb3_dtqn.learning.batches import prepare_images, to_device
from sb3_dtqn.learning.loss_switch import LossSwitch
from sb3_dtqn.learning.switchable import SwitchableDQN
from sb3_dtqn.learning.td import LOSSES
from sb3_dtqn.learning.update import td_losses, td_update
from sb3_dtqn.nets.history import HistoryExtractor, check_window, window_length
from sb3_dtqn.nets.policies import ConvPolicy, HistoryPolicy, MultiInputPolicy, QPolicy
from sb3_dtqn.replay.buffer import SequentialReplayBuffer

FORMAT = 1
_CALIBRATION_STEPS = 256
_PRIORITY_FLOOR = 1e-6  # so that a transition with no error can still be drawn

SelfDTQN = TypeVar("SelfDTQN", bound="DTQN")


@cache
def _compiled_td_losses(cuda_graphs: bool) -> Callable[..., tuple[th.Tensor, th.Tensor]]:
    # The function is compiled, not the modules, so their parameter names in a saved model don't change.
    return th.compile(td_losses, mode="reduce-overhead" if cuda_graphs else None, dynamic=False)


class DTQN(SwitchableDQN):
    """SB3's DQN with the usual improvements and a faster update. Takes all of DQN's arguments, and these:

    :param policy: ``"CnnPolicy"`` (the small conv transformer, or any ``features_extractor_class``),
        ``"HistoryPolicy"`` (memory, under ``HistoryWrapper``), ``"MlpPolicy"`` or ``"MultiInputPolicy"``
    :param n_steps: the length of the returns
    :param double_q: let the online network choose the action that the target network values
    :param dueling: end the network in a value and advantages
    :param prioritized_replay: draw transitions in proportion to ``|TD error| ** priority_alpha``
    :param priority_alpha: 0 is uniform, 1 fully proportional
    :param priority_beta: the importance-sampling exponent at the start; it rises to 1 by the end of training
    :param random_shift: move each training image by up to this many pixels
    :param terminal_value: the value of a terminal state. Below 0, it makes ending an episode (losing a life) costly.
    :param loss: ``"huber"``, ``"mse"``, ``"auto"`` for the rule of ``LossSwitchCallback``,
        or ``"hl_gauss"``, which learns each Q-value as a histogram and needs ``value_range``
    :param value_range: the lowest and highest Q-value that the histogram can express
    :param n_bins: the histogram's number of bins
    :param bf16: run the update's forward passes in bfloat16; the weights stay float32
    :param compile: run them through ``torch.compile``, with CUDA graphs on a GPU
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "CnnPolicy": ConvPolicy,
        "HistoryPolicy": HistoryPolicy,
        "MlpPolicy": QPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    replay_buffer: ReplayBuffer

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 2.5e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 2_000,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = SequentialReplayBuffer,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 5,
        target_update_interval: int = 1_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.01,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = False,
        dueling: bool = True,
        prioritized_replay: bool = False,
        priority_alpha: float = 0.5,
        priority_beta: float = 0.4,
        random_shift: int = 0,
        terminal_value: float = 0.0,
        loss: str = "huber",
        value_range: tuple[float, float] | None = None,
        n_bins: int = 51,
        bf16: bool = False,
        compile: bool = False,
    ) -> None:
        if hasattr(env, "observation_space"):  # SB3's own advice would lead away from memory in both cases
            if policy == "HistoryPolicy":
                check_window(env.observation_space)
            elif policy in ("MlpPolicy", "CnnPolicy") and window_length(env.observation_space):
                raise ValueError(f'Under HistoryWrapper, use "HistoryPolicy", not "{policy}"')
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class or SequentialReplayBuffer,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            target_update_interval=target_update_interval,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.format_version = FORMAT
        self.double_q, self.dueling, self.random_shift, self.loss = double_q, dueling, random_shift, loss
        self.terminal_value, self.prioritized_replay = terminal_value, prioritized_replay
        self.priority_alpha, self.priority_beta = priority_alpha, priority_beta
        self.value_range, self.n_bins = value_range, n_bins
        self.bf16, self.compile = bf16, compile
        self._unread_errors: list[tuple[np.ndarray, th.Tensor]] = []
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_options()
        if self._has_history:
            self._check_history()
        self._configure_head()
        if self.loss == "auto" and self.loss_switch is None:
            self.loss_switch = LossSwitch()
        self._takes_images = is_image_space(self.observation_space)
        self._calibrating = self._has_history
        super()._setup_model()

    @property
    def _has_history(self) -> bool:
        return issubclass(self.policy_class, HistoryPolicy)

    def _configure_head(self) -> None:
        head: dict[str, Any] = {"dueling": self.dueling, "histogram": None}
        if self.loss == "hl_gauss":
            check_count("n_bins", self.n_bins, minimum=2)
            if self.value_range is None or np.shape(self.value_range) != (2,) or np.diff(self.value_range)[0] <= 0:
                raise ValueError(
                    "loss='hl_gauss' needs value_range=(lowest, highest), wide enough for every discounted return: "
                    f"(-10, 10) suits clipped Atari rewards. It got {self.value_range}"
                )
            if self.terminal_value and not self.value_range[0] <= self.terminal_value <= self.value_range[1]:
                raise ValueError(
                    f"terminal_value={self.terminal_value} lies outside value_range={self.value_range}, "
                    "and would be clipped: widen the range, or pass terminal_value=0"
                )
            head["histogram"] = [*self.value_range, self.n_bins]  # a list, as it comes back from a saved model
        if any(self.policy_kwargs.get(name, value) != value for name, value in head.items()):
            raise ValueError(
                f"dueling, loss and value_range ask for the head {head}, but the policy has {self.policy_kwargs}"
            )
        if issubclass(self.policy_class, QPolicy):
            self.policy_kwargs = {**self.policy_kwargs, **head}
        elif any(head.values()):
            raise ValueError(
                f"dueling and loss='hl_gauss' need one of DTQN's policies, not {self.policy_class}: "
                "name the policy with a string, or turn them off"
            )

    def _check_options(self) -> None:
        check_format("This model", self.format_version, FORMAT)
        check_choice("loss", self.loss, [*LOSSES, "auto", "hl_gauss"])
        check_count("batch_size", self.batch_size)
        check_count("random_shift", self.random_shift, minimum=0)
        check_fraction("priority_alpha", self.priority_alpha)
        check_fraction("priority_beta", self.priority_beta)
        if self.value_range is not None and self.loss != "hl_gauss":
            raise ValueError(f"only loss='hl_gauss' uses value_range: with loss={self.loss!r}, pass value_range=None")
        if not (isinstance(self.terminal_value, Real) and np.isfinite(self.terminal_value)):
            raise ValueError(f"terminal_value must be a finite number, not {self.terminal_value!r}")
        if self.random_shift and not is_image_space(self.observation_space):
            given = "HistoryPolicy's windows" if self._has_history else self.observation_space
            raise ValueError(f"random_shift needs uint8 images, not {given}: pass random_shift=0")
        assert self.replay_buffer_class is not None
        if not issubclass(self.replay_buffer_class, SequentialReplayBuffer) and (
            self.prioritized_replay or self.n_steps > 1
        ):
            raise ValueError(
                f"prioritized_replay and n_steps need SequentialReplayBuffer, not {self.replay_buffer_class.__name__}: "
                "leave replay_buffer_class out, or pass n_steps=1 and prioritized_replay=False"
            )

    def _check_history(self) -> None:
        check_window(self.observation_space)
        assert self.replay_buffer_class is not None
        if not issubclass(self.replay_buffer_class, SequentialReplayBuffer):
            raise ValueError(
                "HistoryPolicy learns from SequentialReplayBuffer's windows: leave replay_buffer_class out"
            )
        if self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs:
            raise ValueError("HistoryPolicy scales its own inputs: give VecNormalize norm_obs=False")

    def learn(
        self: SelfDTQN,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DTQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfDTQN:
        super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        self._catch_up()
        return self

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if self._calibrating:
            self._calibrate()
        super().train(gradient_steps, batch_size)

    def _calibrate(self) -> None:
        """Scales a fresh HistoryPolicy's inputs to the steps seen so far, for good once there are enough."""
        online, target = self.q_net.features_extractor, self.q_net_target.features_extractor
        self._calibrating = isinstance(online, HistoryExtractor) and not online.calibrated
        if self._calibrating:
            windows: Any = self.replay_buffer.sample(_CALIBRATION_STEPS).observations
            enough = self.replay_buffer.size() * self.n_envs >= _CALIBRATION_STEPS
            for extractor in (online, target):
                extractor.calibrate(windows, final=enough)  # type: ignore[operator]

    def _gradient_step(self, batch_size: int) -> th.Tensor:
        # Batches are shifted on the host, and cross to a GPU as uint8.
        self.replay_buffer.device = th.device("cpu")
        weights = indices = None
        how = {"env": self._vec_normalize_env, **({"every_step": True} if self._has_history else {})}
        buffer: Any = self.replay_buffer
        if self.prioritized_replay:
            beta = 1 - (1 - self.priority_beta) * max(self._current_progress_remaining, 0)
            batch, weights, indices = buffer.sample_prioritized(batch_size, beta, **how)
        else:
            batch = buffer.sample(batch_size, **how)

        cuda_graphs = self.compile and self.device.type == "cuda"
        if cuda_graphs:
            th.compiler.cudagraph_mark_step_begin()
        loss, errors = td_update(
            self.policy,
            self._prepare(batch),
            gamma=self.gamma,
            loss=self.loss_in_use,
            max_grad_norm=self.max_grad_norm,
            double_q=self.double_q,
            terminal_value=self.terminal_value,
            bf16=self.bf16,
            weights=to_device(weights, self.device),
            losses_of=_compiled_td_losses(cuda_graphs) if self.compile else td_losses,
        )
        if indices is not None:
            self._unread_errors.append((indices, errors.clone()))  # a CUDA graph reuses its outputs' memory
        return loss

    def _prepare(self, batch: ReplayBufferSamples) -> ReplayBufferSamples:
        images = ("observations", "next_observations") if self._takes_images else ()
        return type(batch)(
            *(
                prepare_images(values, self.random_shift, self.device)
                if name in images
                else to_device(values, self.device)
                for name, values in batch._asdict().items()
            )
        )

    def _read_results(self) -> list[float]:
        unread, self._unread_errors = self._unread_errors, []
        for indices, on_device in unread:
            assert isinstance(self.replay_buffer, SequentialReplayBuffer)
            errors = on_device.cpu().numpy()
            if np.isfinite(errors).all():
                self.replay_buffer.set_priorities(indices, (errors + _PRIORITY_FLOOR) ** self.priority_alpha)
        return super()._read_results()

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Epsilon-greedy actions, with a coin for each environment where DQN throws one for all."""
        if deterministic or not self.policy.is_vectorized_observation(observation):
            return super().predict(observation, state, episode_start, deterministic)
        n_envs = len(next(iter(observation.values())) if isinstance(observation, dict) else observation)
        explore = np.random.rand(n_envs) < self.exploration_rate
        actions = np.zeros(n_envs, np.int64) if explore.all() else self.policy.predict(observation)[0]
        actions[explore] = [self.action_space.sample() for _ in range(explore.sum())]
        return actions, state

    def _excluded_save_params(self) -> list[str]:
        # bf16 and compile suit a machine, not a model: ask for them again with load(..., bf16=True).
        return [*super()._excluded_save_params(), "_unread_errors", "_takes_images", "_calibrating", "bf16", "compile"]
