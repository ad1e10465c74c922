"""``sb3-dtqn train``: from its flags to a run."""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn.agents.checking import make_spec
from sb3_dtqn.runs.run import run
from sb3_dtqn.runs.tuning import optimize, trial_settings


def train(callbacks: Sequence[BaseCallback] = (), **flags: Any) -> None:
    """Takes the command's flags under their argparse names."""
    if flags.get("optimize_hyperparameters") and flags.get("minutes") is not None:
        raise ValueError("-optimize gives each trial a number of steps: use -n in place of --minutes")
    spec = make_spec(**flags)
    if flags.get("trial_id") is not None:
        trial = trial_settings(spec, flags["storage"], flags["study_name"], flags["trial_id"])
        spec = make_spec(**{**flags, "seed": spec.seed, "hyperparams": {**trial, **(flags.get("hyperparams") or {})}})
    if flags.get("optimize_hyperparameters"):
        optimize(spec, flags)
    else:
        run(spec, callbacks)
