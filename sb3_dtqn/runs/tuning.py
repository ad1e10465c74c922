"""Opens Optuna's storage, and runs the zoo's own tuner.

The zoo replaces the config's ``policy_kwargs`` with the sampled ones. Here the two are merged instead.
"""

from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_dtqn.agents.build import Builder
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.config.values import from_json
from sb3_dtqn.sb3.zoo import Tuner

_TUNER_FLAGS = "storage study_name n_trials max_total_trials n_jobs sampler pruner optimization_log_path "
_TUNER_FLAGS += "n_startup_trials n_evaluations no_optim_plots"


def open_storage(storage: str) -> str | optuna.storages.BaseStorage:
    """Returns a database URL unchanged, or opens a path as a journal file, which several processes can share."""
    if "://" in storage:
        return storage
    if not storage.lower().endswith(".log"):
        raise ValueError(f"--storage takes a file ending in .log, or a URL such as sqlite:///study.db, not {storage}")
    Path(storage).parent.mkdir(parents=True, exist_ok=True)
    # Optuna's own locks are files that a killed worker leaves behind. The operating system releases this lock.
    lock: Any = FileLock(f"{storage}.flock")
    with lock, open(storage, "ab+") as journal:  # drop any half-written last line, which would corrupt the next one
        journal.seek(0)
        journal.truncate(journal.read().rfind(b"\n") + 1)
    return optuna.storages.JournalStorage(JournalFileBackend(storage, lock))


def _merged(sampled: dict[str, Any], builder: Builder) -> dict[str, Any]:
    own = builder.arguments.get("policy_kwargs") or {}
    return {**sampled, "policy_kwargs": {**own, **sampled.get("policy_kwargs", {})}}


def optimize(spec: RunSpec, flags: dict[str, Any]) -> None:
    """Runs ``sb3-dtqn train -optimize``."""
    builder, sample = Builder(spec), HYPERPARAMS_SAMPLER[spec.algo]
    options = {name: flags[name] for name in _TUNER_FLAGS.split()}
    options.update(n_timesteps=spec.n_timesteps, n_eval_episodes=spec.eval_episodes, n_eval_envs=spec.n_eval_envs)
    options.update(seed=spec.seed, verbose=spec.verbose, device=spec.device)
    tuner = Tuner(spec.algo, spec.env, spec.log_folder, builder.make_env, **options)
    tuner.optimize(
        builder.arguments, spec.entry.n_envs, spec.entry.callback, lambda *args: _merged(sample(*args), builder)
    )


def trial_settings(spec: RunSpec, storage: str | None, study_name: str | None, number: int) -> dict[str, Any]:
    if not (storage and study_name):
        raise ValueError("--trial-id needs --storage and --study-name")
    try:
        trials = optuna.load_study(study_name=study_name, storage=open_storage(storage)).trials
    except KeyError:
        raise ValueError(f"{storage} holds no study named {study_name}: check --study-name") from None
    if not 0 <= number < len(trials):
        raise ValueError(f"The study has {len(trials)} trials, so there is no --trial-id {number}")
    if whole := trials[number].user_attrs.get("config"):  # from `sb3-dtqn tune`
        return from_json(whole)
    return _merged(HYPERPARAMS_CONVERTER[spec.algo](trials[number].params), Builder(spec))
