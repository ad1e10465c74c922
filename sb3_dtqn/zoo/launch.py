"""``sb3-dtqn train``: from its flags to a run."""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn.zoo.checking import make_spec
from sb3_dtqn.zoo.run import run
from sb3_dtqn.zoo.spec import RunSpec
from sb3_dtqn.zoo.tuning import optimize, trial_settings


def spec_of(flags: dict[str, Any]) -> RunSpec:
    overrides = {name: flags[name] for name in ("hyperparams", "env_kwargs", "n_timesteps") if name in flags}
    return make_spec(**RunSpec.options_in(flags), **overrides)


def train(callbacks: Sequence[BaseCallback] = (), **flags: Any) -> None:
    """Takes the command's flags under their argparse names."""
    if flags.get("optimize_hyperparameters") and flags.get("minutes") is not None:
        raise ValueError("-optimize gives each trial a number of steps: use -n in place of --minutes")
    spec = spec_of(flags)
    if flags.get("trial_id") is not None:
        trial = trial_settings(spec, flags["storage"], flags["study_name"], flags["trial_id"])
        spec = spec_of({**flags, "seed": spec.seed, "hyperparams": {**trial, **(flags.get("hyperparams") or {})}})
    if flags.get("optimize_hyperparameters"):
        optimize(spec, flags)
    else:
        run(spec, callbacks)
