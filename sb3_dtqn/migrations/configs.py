"""Packaged configs that have changed or gone, and that a stored study may have begun with."""

from pathlib import Path

RETIRED_CONFIGS = {"dtqn/first-release": Path(__file__).with_name("first-release.yml")}

# Where the `default` entry of each earlier release differs from today's.
EARLIER_DEFAULTS: dict[str, dict[str, object]] = {
    "0.1.0": dict(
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
    "0.2.0": dict(batch_size=128, gap_weight=0.7),
}
