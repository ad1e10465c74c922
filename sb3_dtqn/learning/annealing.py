"""Cycles in which returns shorten and the horizon grows, after BBF (Schwarzer et al., arXiv 2305.19452).

Long, plain sums of rewards teach a fresh network quickly, but charge an action with later mistakes. So they serve only
until the last cycle's returns have shortened. From then on, a sum stops before an action that is clearly worse.
"""

from typing import NamedTuple

import torch as th
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dtqn.learning.settings import DTQNSettings

_LAST_RESET = 0.45  # of the run; the last cycle is the longest, since its network is the one that is kept
_ANNEALING = 0.55  # of each cycle
_FACTOR = 3  # by which returns are longer, and the horizon is shorter, at the start of a cycle
# A network that has seen each step many times has small errors on them, and gaps that are mostly noise. Sums that stop
# at one usual error, or get those gaps back, then drive its values up.
_TOLERANCE = 4  # usual errors
_SHRINK = 0.5  # how far a reset moves the layers before the dense ones towards fresh weights


class Horizon(NamedTuple):
    """What the returns of an update are made with."""

    n_steps: int
    gamma: float
    tolerance: float | None  # a sum stops before a larger gap, and with None it never does
    gap_share: float = 0.0  # of a smaller gap, which is added back


def cycle_at(n_cycles: int, done: float) -> tuple[int, float]:
    """The cycle, from 0, at this share of the run, and the share of that cycle that is done."""
    last_start = _LAST_RESET if n_cycles > 1 else 0.0
    if done >= last_start:
        return n_cycles - 1, (done - last_start) / (1 - last_start)
    cycle, within = divmod(done / last_start * (n_cycles - 1), 1)
    return int(cycle), within


def horizon_at(settings: DTQNSettings, done: float, usual_error: float) -> Horizon:
    """:param done: the share of the run"""
    if not settings.annealing_cycles:
        # Advantage learning has widened the gaps, so only a share of one is a true cost.
        return Horizon(settings.n_steps, settings.gamma, usual_error, gap_share=1 - settings.gap_weight)
    cycle, within = cycle_at(settings.annealing_cycles, done)
    if cycle == settings.annealing_cycles - 1 and within >= _ANNEALING:
        return Horizon(settings.n_steps, settings.gamma, _TOLERANCE * usual_error)
    factor = _FACTOR ** max(1 - within / _ANNEALING, 0)
    return Horizon(round(settings.n_steps * factor), max(1 - (1 - settings.gamma) * factor, 0), tolerance=None)


@th.no_grad()
def reset_network(policy: DQNPolicy) -> None:
    """Replaces the last layers, and shrinks the others. A network learns more from its replay if it starts afresh."""
    fresh = dict(policy.make_q_net().named_parameters())
    for network in (policy.q_net, policy.q_net_target):
        for name, parameter in network.named_parameters():
            is_early = name.startswith("features_extractor.") and ".dense." not in name
            parameter.lerp_(fresh[name], _SHRINK if is_early else 1.0)
    policy.optimizer.state.clear()
