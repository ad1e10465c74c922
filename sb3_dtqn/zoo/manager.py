"""One configuration in one folder: the zoo's experiment, with our evaluation, checkpoints and safe saves."""

import os
import shlex
import shutil
import signal
import tempfile
from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rl_zoo3 import ALGOS, get_latest_run_id
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.callbacks.evaluation import EpisodeEvalCallback, StepEvalCallback
from sb3_dtqn.checkpoints.folder import CheckpointFolder, Manifest
from sb3_dtqn.checkpoints.state import newest_sound, restore
from sb3_dtqn.files import atomic_write
from sb3_dtqn.zoo.configs import apply_flags, read_entry
from sb3_dtqn.zoo.logs import RunCheckpointCallback, continue_logs, save_normalization
from sb3_dtqn.zoo.runs import RunFolder, describe
from sb3_dtqn.zoo.threaded import threaded_factory
from sb3_dtqn.zoo.tuning import keep_network, trial_hyperparams


class Run(ExperimentManager):
    """A new run. Takes the arguments that the zoo's ``train`` gives its own manager, and callbacks to add."""

    def __init__(
        self, *args: Any, vec_env_type: str = "dummy", callbacks: Sequence[BaseCallback] = (), **kwargs: Any
    ) -> None:
        self.vec_env_type, self.added_callbacks = vec_env_type, callbacks
        super().__init__(*args, vec_env_type=vec_env_type.replace("ale", "dummy"), **kwargs)  # type: ignore[misc]
        self.uuid_str = kwargs["uuid_str"]
        self.made_folder = False
        self.manifest: Manifest | None = None  # of the checkpoint that it carries on from

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if not self.config.endswith((".yml", ".yaml")):
            return super().read_hyperparameters()
        print(f"Config: {self.config}")
        hyperparams = read_entry(Path(self.config), self.env_name.gym_id)
        if self.trial_id is not None:
            hyperparams.update(trial_hyperparams(self, hyperparams))
        hyperparams = apply_flags(hyperparams, vars(self.args))
        return hyperparams, OrderedDict(sorted(hyperparams.items()))

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        try:
            result = super().setup_experiment()
        except BaseException as error:
            if self.made_folder:  # or `enjoy` would take it for the latest run
                shutil.rmtree(self.save_path)
            if isinstance(error, TypeError | AttributeError | ImportError | NameError | SyntaxError):
                raise ValueError(f"A setting in {self.config} or --hyperparams can't be used: {error}") from error
            raise
        if result is None and self.made_folder:  # trials keep nothing there
            shutil.rmtree(self.save_path)
        return result

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        try:
            return super()._load_pretrained_agent(hyperparams, env)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"{self.trained_agent} doesn't load as --algo {self.algo} with {self.config}: "
                f"give the --algo and --conf-file that it was trained with ({error})"
            ) from error

    def create_log_folder(self) -> None:
        while not self.made_folder:  # another process may be taking the same number
            name = f"{self.env_name}_{get_latest_run_id(self.log_path, self.env_name) + 1}{self.uuid_str}"
            self._use_folder(Path(self.log_path) / name)
            try:
                Path(self.save_path).mkdir(parents=True)
            except FileExistsError:
                if not Path(self.save_path).is_dir():
                    raise
            else:
                self.made_folder = True
        self.lock = CheckpointFolder(self.save_path).lock()
        super().create_log_folder()

    def _use_folder(self, path: Path) -> None:
        self.save_path, self.params_path = str(path), str(path / self.env_name)

    def create_callbacks(self) -> None:
        self.eval_env_kwargs = {**self.env_kwargs, **(self._eval_env_kwargs_args or {})}  # the same game, unless asked
        if self.optimize_hyperparameters:
            return
        self.callbacks[:0] = self.added_callbacks
        evaluations = [callback for callback in self.callbacks if isinstance(callback, EpisodeEvalCallback)]
        if not evaluations and self.eval_freq > 0:
            evaluations = [StepEvalCallback(eval_freq=self.eval_freq, n_eval_episodes=self.n_eval_episodes)]
            self.callbacks += evaluations
        for callback in evaluations[:1]:
            callback.eval_env = callback.eval_env or self.create_envs(self.n_eval_envs, eval_env=True)
            callback.best_model_save_path = callback.best_model_save_path or self.save_path
            callback.log_path = callback.log_path or self.save_path
        if self.save_freq > 0:
            self.callbacks.append(RunCheckpointCallback(self.save_freq, self.save_path, self.params_path))

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        if self.vec_env_type == "ale" and not eval_env:
            with patch("rl_zoo3.exp_manager.make_vec_env", threaded_factory(self.env_name.gym_id, self.wrappers)):
                return super().create_envs(n_envs, eval_env, no_log)
        # Subprocesses inherit this, and so outlive a Ctrl-C for long enough to be checkpointed.
        theirs = signal.signal(signal.SIGINT, signal.SIG_IGN) if self.vec_env_type == "subproc" else None
        try:
            return super().create_envs(n_envs, eval_env, no_log)
        finally:
            if theirs is not None:
                signal.signal(signal.SIGINT, theirs)

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        self.wrappers = hyperparams.get("env_wrapper")
        return super()._preprocess_hyperparams(hyperparams)

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        final = Path(self.params_path)
        with tempfile.TemporaryDirectory() as draft, patch.object(self, "params_path", draft):
            super()._save_config(saved_hyperparams)
            for name in sorted(os.listdir(draft), reverse=True):  # args.yml last: it makes the folder a run
                with atomic_write(final / name) as file:
                    file.write(Path(draft, name).read_bytes())

    def hyperparameters_optimization(self) -> None:
        with keep_network(self.algo, self._hyperparams):
            super().hyperparameters_optimization()

    def learn(self, model: BaseAlgorithm) -> None:
        print(f"Network: {describe(model)}", flush=True)
        progress = ProgressBarCallback()
        log_interval = (
            {} if self.log_interval == -1 else {"log_interval": self.log_interval if self.log_interval > 0 else None}
        )
        try:
            model.learn(
                self.n_timesteps - (model.num_timesteps if self.manifest else 0),
                callback=[*self.callbacks, *([progress] if self.show_progress else [])],
                reset_num_timesteps=self.manifest is None,
                **log_interval,  # type: ignore[arg-type]
            )
        except KeyboardInterrupt:
            if self.save_freq > 0:
                print(f"Stopped. To carry on: sb3-dtqn train --resume {shlex.quote(self.save_path)}")
            else:
                self.save_trained_model(model)
            raise
        finally:
            if hasattr(progress, "pbar"):
                progress.pbar.close()
            assert model.env is not None
            model.env.close()

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        folder = Path(self.save_path)
        if self.save_replay_buffer and isinstance(model, OffPolicyAlgorithm):
            with atomic_write(folder / "replay_buffer.pkl") as file:
                model.save_replay_buffer(file)
        if (normalize := model.get_vec_normalize_env()) is not None:
            save_normalization(normalize, Path(self.params_path))
        with atomic_write(folder / f"{self.env_name}.zip") as file:  # last: it marks the run as finished
            model.save(file)
        print(f"Saved to {folder}. To score it: sb3-dtqn eval {shlex.quote(str(folder))}")


class ResumedRun(Run):
    """Carries a run on in its own folder, with the settings saved there."""

    def __init__(self, folder: RunFolder, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.folder = folder
        self._use_folder(folder.path)
        self.lock = folder.checkpoints.lock()
        self.manifest = newest_sound(folder.checkpoints) if folder.checkpoints.steps() else None
        if self.manifest is None:
            print("The run stopped before its first checkpoint, so it starts again")
        else:
            self.continue_training, self.trained_agent = True, ""

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return deepcopy(self.folder.config), self.folder.config

    def create_log_folder(self) -> None:
        if self.manifest is not None:
            self.monitor_kwargs = {**self.monitor_kwargs, "override_existing": False}

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        """They are there already."""

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        if self.manifest is None:
            return super()._load_pretrained_agent(hyperparams, env)
        unsaved = {name: hyperparams[name] for name in ("bf16", "compile") if name in hyperparams}
        algorithm: Any = ALGOS[self.algo]
        model = restore(
            self.folder.checkpoints, self.manifest, algorithm, env, device=self.device, verbose=self.verbose, **unsaved
        )
        continue_logs(model, self.folder.path, self.manifest["run"])
        print(f"Resuming at step {model.num_timesteps} of {self.n_timesteps}")
        return model
