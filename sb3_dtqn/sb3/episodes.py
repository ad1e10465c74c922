"""Marks where episodes were abandoned in SB3's replay buffers.

HER, n-step and memory-optimised buffers assume that consecutive steps belong to one episode, even if the environment
was reset between them.
"""

import warnings

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def cut_episodes(buffer: ReplayBuffer | None) -> None:
    """Marks the unfinished episodes as truncated, in the three kinds of buffer that need it."""
    if buffer is None or not buffer.size():
        return
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The last trajectory")  # its advice is for load_replay_buffer
            buffer.truncate_last_trajectory()
    elif isinstance(buffer, NStepReplayBuffer) or (buffer.optimize_memory_usage and "dones" in vars(buffer)):
        unfinished = buffer.pos - 1, buffer.dones[buffer.pos - 1] == 0
        buffer.dones[unfinished], buffer.timeouts[unfinished] = True, buffer.handle_timeout_termination


def attach_buffer(model: OffPolicyAlgorithm, buffer: ReplayBuffer) -> None:
    """Attaches a buffer as ``load_replay_buffer`` does, and also truncates unfinished episodes if a reset is due."""
    model.replay_buffer, buffer.device = buffer, model.device
    if isinstance(buffer, HerReplayBuffer) and model.env is not None:
        buffer.set_env(model.env)
    if model._last_obs is None:  # the next `learn` resets the environment
        cut_episodes(buffer)
