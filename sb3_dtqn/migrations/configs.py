"""Packaged configs that have been changed or removed, and that a stored study may have started with."""

from pathlib import Path

RETIRED_CONFIGS = {"dtqn/first-release": Path(__file__).with_name("first-release.yml")}

# For each earlier release, the settings in which an entry of dtqn.yml differed from the current one.
EARLIER_DEFAULTS: dict[str, dict[str, object]] = {
    "default, 0.1.0": dict(
        n_envs=4,
        batch_size=64,
        gamma=0.96,
        n_steps=1,
        target_update_interval=100,
        exploration_fraction=0.3,
        longest_hold=1,
        gap_weight=0.7,
        online_gap=False,
        n_bins=101,
    ),
    "default, 0.2.0": dict(batch_size=128, gap_weight=0.7),
    "atari, 0.2.0": dict(
        policy="sb3_dtqn.nets.policies.SpritePolicy",
        gradient_steps=1,
        learning_rate="lin_1e-3",
        longest_hold=1,
        averaged_target=False,
        gamma=0.99,
        n_steps=3,
        annealing_cycles=0,
        gap_weight=0.8,
        prioritized_replay=False,
        lost_life_value=-2,
    ),
}
