"""A penalty on repeated actions, which the paper suggests to keep a policy from collapsing onto one action."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dtqn.checks import check_count, check_number


def monitored(env: VecEnv) -> VecEnv:
    """Wraps the environment in ``VecMonitor``, unless it already reports ``info["episode"]``."""
    return env if is_vecenv_wrapped(env, VecMonitor) or all(env.env_is_wrapped(Monitor)) else VecMonitor(env)


class VecRepeatPenalty(VecEnvWrapper):
    """Lowers the reward that the agent learns from while it holds one action.

    It wraps the vector environment so that it sits outside every ``Monitor``: reported scores stay raw.

    :param venv: an environment with discrete actions
    :param penalty: taken off each reward once the action has been held too long
    :param patience: how many steps in a row an action may be taken without a penalty
    """

    def __init__(self, venv: VecEnv, penalty: float = 0.01, patience: int = 8) -> None:
        check_count("patience", patience)
        check_number("penalty", penalty, 0, float(np.finfo(np.float32).max))
        if not (isinstance(venv, VecEnv) and isinstance(venv.action_space, spaces.Discrete)):
            raise ValueError(f"VecRepeatPenalty needs a VecEnv with Discrete actions, as from make_atari, not {venv}")
        super().__init__(monitored(venv))
        self.penalty, self.patience = penalty, patience
        self.held_action = np.zeros(self.num_envs, int)
        self.held_for = np.zeros(self.num_envs, int)

    def reset(self) -> VecEnvObs:
        self.held_for[:] = 0
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self.held_for = np.where(actions == self.held_action, self.held_for + 1, 1)
        self.held_action = np.array(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        rewards = rewards - np.float32(self.penalty) * (self.held_for > self.patience)
        self.held_for[dones] = 0
        return observations, rewards, dones, infos
