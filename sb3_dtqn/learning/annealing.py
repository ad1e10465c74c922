"""Cycles in which returns shorten and the horizon grows, after BBF (Schwarzer et al., arXiv 2305.19452).

Long, plain sums of rewards teach a fresh network quickly, but charge an action with later mistakes. So they serve only
in the first three quarters of a run. What the agent ends with is learned from the corrected returns.
"""

from typing import NamedTuple

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.learning.settings import DTQNSettings

_LAST_RESET = 0.45  # of the run; the last cycle is the longest, since its network is the one that is kept
_ANNEALING = 0.55  # of each cycle
_LONGER_RETURNS, _SHORTER_HORIZON = 10 / 3, 3  # at the start of a cycle
_SHRINK = 0.5  # how far a reset moves the layers before the dense ones towards fresh weights


class Horizon(NamedTuple):
    """What the returns of an update are made with."""

    n_steps: int
    gamma: float
    is_corrected: bool = True


def cycle_at(n_cycles: int, done: float) -> tuple[int, float]:
    """The cycle, from 0, at this share of the run, and the share of that cycle that is done."""
    last_start = _LAST_RESET if n_cycles > 1 else 0.0
    if done >= last_start:
        return n_cycles - 1, (done - last_start) / (1 - last_start)
    cycle, within = divmod(done / last_start * (n_cycles - 1), 1)
    return int(cycle), within


def horizon_at(settings: DTQNSettings, done: float) -> Horizon:
    """:param done: the share of the run"""
    cycle, within = cycle_at(settings.annealing_cycles, done)
    left = max(1 - within / _ANNEALING, 0)
    if not settings.annealing_cycles or (cycle == settings.annealing_cycles - 1 and not left):
        return Horizon(settings.n_steps, settings.gamma)
    gamma = max(1 - (1 - settings.gamma) * _SHORTER_HORIZON**left, 0)
    return Horizon(round(settings.n_steps * _LONGER_RETURNS**left), gamma, is_corrected=False)


@th.no_grad()
def reset_network(policy: DQNPolicy) -> None:
    """Replaces the last layers, and shrinks the others. A network learns more from its replay if it starts afresh."""
    fresh = dict(policy.make_q_net().named_parameters())
    for network in (policy.q_net, policy.q_net_target):
        for name, parameter in network.named_parameters():
            is_early = name.startswith("features_extractor.") and ".dense." not in name
            parameter.lerp_(fresh[name], _SHRINK if is_early else 1.0)
    policy.optimizer.state.clear()
