"""``sb3-dtqn tune``: an Optuna study whose trials are ordinary runs."""

import io
import shlex
import sys
import tempfile
import warnings
from contextlib import closing, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from filelock import FileLock
from optuna.trial import TrialState

from sb3_dtqn.agents.build import Builder
from sb3_dtqn.agents.checking import checked, make_spec
from sb3_dtqn.callbacks.evaluation import StepEvalCallback
from sb3_dtqn.checks import DivergenceError, check_count, check_format
from sb3_dtqn.config.entry import Entry, as_meant
from sb3_dtqn.config.packaged import choose_config, short_name
from sb3_dtqn.config.stored import as_inherited, in_effect, keeps_stored, write_config
from sb3_dtqn.config.values import from_json, plain, to_json
from sb3_dtqn.config.variants import Variant
from sb3_dtqn.evaluation.play import Games
from sb3_dtqn.runs.run import run
from sb3_dtqn.runs.tuning import open_storage
from sb3_dtqn.sb3.zoo import make_pruner, make_sampler
from sb3_dtqn.study.search_space import SearchSpace

FORMAT = 2
_DEFAULT_TRIALS = 50
# A killed worker's trial stays "running" for ever, so running trials don't count towards the total.
_COUNTED = (TrialState.COMPLETE, TrialState.PRUNED)
_STUDYS_OWN = ("env", "algo", "max_parameters", "n_evaluations", "eval_episodes", "eval_env_kwargs")


class _TrialEvaluation(StepEvalCallback):
    def __init__(self, trial: optuna.Trial, **kwargs: Any) -> None:
        super().__init__(name="trial", **kwargs)  # the config may have an evaluation of its own
        self.trial = trial
        self.means: list[float] = []

    def _log(self, games: Games) -> None:
        self.means.append(games.mean)
        self.trial.set_user_attr("top_action_share", games.top_action_share)
        self.trial.report(games.mean, len(self.means))
        if self.trial.number and self.trial.should_prune():
            raise optuna.TrialPruned


class Tuner:
    """Runs a search for settings, given the flags of ``sb3-dtqn tune``."""

    def __init__(self, flags: dict[str, Any]) -> None:
        self.flags, self.env = flags, flags["env"]
        self.variant = Variant.parse(flags["conf_file"])
        self.algo, config = choose_config(flags["algo"], self.variant.config)
        if self.algo not in ("dqn", "dtqn"):
            raise ValueError(f"tune has search spaces for dqn and dtqn. For {self.algo}, use train -optimize")
        for name in ("n_trials", "max_total_trials", "n_evaluations", "eval_episodes"):
            if flags[name] is not None:
                check_count(f"--{name.replace('_', '-')}", flags[name])
        self.spec = make_spec(**flags)
        self._set_entry(plain(self.spec.entry.given))

        self.name = flags["study_name"] or f"{self.env}-{self.variant.name(config.stem)}"
        self.stem = Path(flags["log_folder"], self.algo, self.name.replace("/", "-"))
        self.study = self._open_study(packaged=short_name(config))

    def _set_entry(self, entry: dict[str, Any]) -> None:
        self.entry, self.eval_freq = entry, int(entry["n_timesteps"]) // self.flags["n_evaluations"]
        check_count("the number of steps between evaluations", self.eval_freq)
        builder = Builder(self.spec.but(entry=Entry.stored(entry), verbose=0))
        with closing(builder.make_env(n_envs=1)) as env:
            self.space = SearchSpace(entry, self.algo, builder.make_model(env), self.flags["max_parameters"])

    def _settings(self) -> dict[str, Any]:
        """The settings that all trials of a study must share to be comparable."""
        own = {**self.flags, "algo": self.algo, "max_parameters": self.space.max_parameters}
        return plain({**{name: own[name] for name in _STUDYS_OWN}, **self.entry})

    def _open_study(self, packaged: str | None) -> optuna.Study:
        self.stem.parent.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(f"{self.stem}.lock")
        storage = self.flags["storage"] or f"{self.stem}.log"
        with self.lock:
            study = optuna.create_study(
                storage=open_storage(storage),
                study_name=self.name,
                pruner=make_pruner(self.flags["pruner"], **self.flags),
                direction="maximize",
                load_if_exists=True,
            )
            if not study.trials and "sb3_dtqn" not in study.user_attrs:
                study.set_user_attr("sb3_dtqn", {"format": FORMAT, "settings": to_json(self._settings())})
        if "sb3_dtqn" not in study.user_attrs:
            raise ValueError(f"The study {self.name} wasn't made by sb3-dtqn tune: choose another --study-name")
        check_format(f"The study {self.name}", study.user_attrs["sb3_dtqn"]["format"], FORMAT)
        stored = from_json(study.user_attrs["sb3_dtqn"]["settings"])
        begun = {name: value for name, value in stored.items() if name not in _STUDYS_OWN}
        asked = self.variant.apply(begun, self.flags)
        if packaged and begun != self.entry and keeps_stored(packaged, begun, self.entry, asked):
            self._set_entry(as_meant(begun))
        elif (kept := as_inherited(self.name, begun, self.entry, self.spec.places, self.algo)) != self.entry:
            self._set_entry(as_meant(kept))
        stored, settings = (in_effect(each, self.algo) for each in (stored, self._settings()))
        if changed := sorted(name for name in {*stored, *settings} if stored.get(name) != settings.get(name)):
            raise ValueError(
                f"The study {self.name} was started with other settings for {', '.join(changed)}, so its trials "
                "wouldn't be comparable: repeat the first command, or choose another --study-name"
            )
        return study

    def run(self) -> None:
        total = self.flags["max_total_trials"]
        optuna.logging.set_verbosity(optuna.logging.INFO if self.flags["verbose"] else optuna.logging.WARNING)
        try:
            if total is None or len(self.study.get_trials(states=_COUNTED)) < total:
                stop = [] if total is None else [optuna.study.MaxTrialsCallback(total, _COUNTED)]
                self.study.optimize(
                    self._objective,
                    n_trials=self.flags["n_trials"] or (None if total else _DEFAULT_TRIALS),
                    callbacks=[self._after_trial, *stop],
                    gc_after_trial=True,
                )
        finally:
            print(self._export())

    def _after_trial(self, *_: Any) -> None:
        self._export()  # so that a killed worker loses no result

    def _objective(self, trial: optuna.Trial) -> float:
        # A seed for each trial: workers given the same --seed, or one restarted, would otherwise repeat each other.
        entropy = None if self.flags["seed"] < 0 else [self.flags["seed"], trial.number]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0]) // 2
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            trial.study.sampler = make_sampler(self.flags["sampler"], **{**self.flags, "seed": seed})
        # Trial 0 runs the config unchanged, so that no worse settings can win.
        entry = self.space.sample(trial) if trial.number else self.entry
        trial.set_user_attr("config", to_json(entry))
        trial.set_user_attr("seed", seed)

        evaluation = _TrialEvaluation(trial, eval_freq=self.eval_freq, n_eval_episodes=self.flags["eval_episodes"])
        quiet = nullcontext() if self.flags["verbose"] > 1 else redirect_stdout(io.StringIO())
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, quiet:
            kept = self.flags["optimization_log_path"]
            folder = str(Path(kept, f"trial_{trial.number}")) if kept else scratch
            try:
                run(
                    checked(self.spec.but(entry=Entry.read(self.algo, entry), log_folder=folder, seed=seed)),
                    [evaluation],
                )
            except DivergenceError as error:
                print(f"Trial {trial.number} diverged: {error}", file=sys.stderr)
                raise optuna.TrialPruned from error
            finally:
                if hasattr(evaluation, "env"):
                    evaluation.env.close()
        if not evaluation.means:
            raise ValueError(
                "A callback ended training before the first evaluation: lower -n, or raise --n-evaluations"
            )
        return evaluation.means[-1]

    def _export(self) -> str:
        """Writes the best trial so far as a config file, and says how to use it."""
        path = Path(f"{self.stem}.yml")
        with self.lock:
            if not self.study.get_trials(states=[TrialState.COMPLETE]):
                return "No trial has finished yet"
            best = self.study.best_trial
            summary = f"Trial {best.number} is the best of {len(self.study.get_trials(states=_COUNTED))}"
            summary += f", scoring {best.value:.6g} with seed {best.user_attrs['seed']}."
            write_config(path, {self.env: from_json(best.user_attrs["config"])}, summary)
        packages = ["--gym-packages", *self.flags["gym_packages"]] if self.flags["gym_packages"] else []
        command = ["sb3-dtqn", "train", "--algo", self.algo, "--env", self.env, "--conf-file", str(path), *packages]
        return f"{summary} To train it: {shlex.join(command)}"
