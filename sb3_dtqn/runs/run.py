"""Trains one run in a folder with the zoo's layout, either from the start or from where it stopped."""

import shlex
import shutil
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dtqn.agents.build import Builder
from sb3_dtqn.agents.describe import describe
from sb3_dtqn.agents.pretrained import replay_beside
from sb3_dtqn.callbacks.evaluation import EpisodeEvalCallback, StepEvalCallback
from sb3_dtqn.callbacks.minutes import StopTrainingOnMinutes, Stopwatch, seconds_trained
from sb3_dtqn.checkpoints.folder import CheckpointFolder, Manifest
from sb3_dtqn.checkpoints.state import newest_sound, restore
from sb3_dtqn.checks import check_format
from sb3_dtqn.config.entry import SCHEDULES, Entry
from sb3_dtqn.config.spec import FORMAT, RunSpec, check_budget
from sb3_dtqn.files import atomic_write
from sb3_dtqn.runs.budget import SecondsBar, describe_budget, record_time, spent_budget
from sb3_dtqn.runs.extension import check_extension, describe_schedules, reopen, with_budget
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.runs.logs import RunCheckpointCallback, continue_logs
from sb3_dtqn.runs.status import StatusLine
from sb3_dtqn.sb3.logs import numbered_logger
from sb3_dtqn.sb3.models import plan_total
from sb3_dtqn.sb3.zoo import latest_run_number


def run(spec: RunSpec, callbacks: Sequence[BaseCallback] = ()) -> Path:
    """Trains the run in a new numbered folder, and returns that folder."""
    print(f"{'=' * 10} {spec.env} {'=' * 10}\nSeed: {spec.seed}\nConfig: {spec.conf_file}")
    _check_record(spec)
    if spec.track:
        spec = _tracked(spec)
    builder, folder = Builder(spec), _new_folder(spec)
    try:
        with _locked(folder.path):
            callbacks = _callbacks(builder, folder, callbacks)
            model = _fresh_model(builder, folder)
            folder.write(spec)
            _train(spec, folder, model, callbacks, resumed=False)
    finally:
        if not folder.args_file.exists():  # `enjoy` would mistake the leftover folder for the latest run
            shutil.rmtree(folder.path, ignore_errors=True)
    return folder.path


def resume(
    path: str | Path,
    callbacks: Sequence[BaseCallback] = (),
    *,
    n_timesteps: int = -1,
    minutes: float | None = None,
    clock: str | None = None,
    **machine: Any,
) -> None:
    """Continues a run until its budget is spent. ``n_timesteps`` or ``minutes`` can give it a larger total budget.

    ``machine`` overrides the ``RunSpec`` fields that don't affect results, such as ``device``.
    """
    check_budget(n_timesteps, minutes, clock)
    stored = RunFolder(path)
    check_format(f"The run in {path}", stored.args.get("sb3_dtqn_format", 0), FORMAT)
    if "sb3_dtqn_format" not in stored.args or stored.args["save_freq"] <= 0:
        raise ValueError(
            f"{path} wasn't trained with our checkpoints. To train on from its weights alone, use -i MODEL.zip "
            "with the run's --algo and --conf-file"
        )
    begun = stored.spec
    wanted = with_budget(begun, n_timesteps, minutes, clock)
    extends = (wanted.n_timesteps, wanted.minutes, wanted.clock) != (begun.n_timesteps, begun.minutes, begun.clock)
    if not stored.final_model.exists():
        _check_nothing_is_missing(stored)
    elif not extends:
        print(f"The run in {path} has finished already. To train it longer, add -n or --minutes with a larger total")
        return
    with _locked(stored.path):
        manifest = newest_sound(stored.checkpoints) if stored.checkpoints.steps() else None
        if extends:
            check_extension(stored, manifest, begun, wanted)
        spec = wanted.but(**RunSpec.among(machine))
        if manifest is not None:  # the checkpoint has the network, and the pretrained model may no longer exist
            settings = {key: value for key, value in spec.entry.given.items() if key not in ("policy", "policy_kwargs")}
            spec = spec.but(entry=Entry.stored(settings), trained_agent="")
        builder = Builder(_tracked(spec) if spec.track else spec)
        callbacks = _callbacks(builder, stored, callbacks)
        if manifest is None:
            print("The run has no checkpoint yet, so it starts again")
        model = _fresh_model(builder, stored) if manifest is None else _restored_model(builder, stored, manifest)
        if extends:
            if manifest is not None:
                print(describe_schedules(model, callbacks, begun, wanted))
            _extend(stored, wanted, manifest["step"] if manifest else 0)
        _train(spec, stored, model, callbacks, resumed=manifest is not None)


def _extend(stored: RunFolder, new: RunSpec, step: int) -> None:
    """Extends the run. The new budget is written last, so that after a crash the same command finishes the job."""
    if step:
        new = new.but(extended_at=(*new.extended_at, step))
    if stored.final_model.exists():
        reopen(stored, step)
    stored.write(new)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = CheckpointFolder(folder).lock()
    try:
        yield
    finally:
        lock.release(force=True)  # after an exception, the checkpoint callback still holds the lock too


def _check_nothing_is_missing(stored: RunFolder) -> None:
    """Refuses to restart a run whose checkpoints were deleted, since that would overwrite its models.

    A checkpoint's state file is written before its model, so a model without one means that files were deleted.
    """
    checkpoints, steps = stored.checkpoints, stored.model_steps
    unfinished = [int(state.stem) for state in checkpoints.inner.glob("*.state") if state.stem.isdigit()]
    if not checkpoints.steps() and (len(steps) > 1 or set(steps) - set(unfinished)):
        newest = checkpoints.model_path(max(steps))
        raise ValueError(
            f"The checkpoints in {checkpoints.inner} are missing, and starting again would overwrite the run's models. "
            f"Restore that folder, or begin a new run from the weights with -i {shlex.quote(str(newest))}"
        )


def _new_folder(spec: RunSpec) -> RunFolder:
    (runs := Path(spec.log_folder, spec.algo)).mkdir(parents=True, exist_ok=True)
    number, suffix = latest_run_number(runs, spec.env), f"_{uuid.uuid4()}" if spec.uuid else ""
    while True:  # another process may be taking the same number
        number += 1
        try:
            (folder := runs / f"{spec.env_name}_{number}{suffix}").mkdir()
        except FileExistsError:
            continue
        return RunFolder(folder, env_name=spec.env_name)


def _callbacks(builder: Builder, folder: RunFolder, added: Sequence[BaseCallback]) -> list[BaseCallback]:
    spec, callbacks = builder.spec, [*added, *builder.callbacks]
    if spec.eval_freq > 0 and not any(isinstance(callback, EpisodeEvalCallback) for callback in callbacks):
        callbacks.append(StepEvalCallback(eval_freq=spec.eval_freq, n_eval_episodes=spec.eval_episodes))
    if evaluation := builder.give_evaluation_env(callbacks):
        evaluation.best_model_save_path = evaluation.best_model_save_path or folder.path
        evaluation.log_path = evaluation.log_path or folder.path
    if spec.save_freq > 0:
        callbacks.append(RunCheckpointCallback(spec.save_freq, folder))
    return callbacks


def _fresh_model(builder: Builder, folder: RunFolder) -> Any:
    spec, model = builder.spec, builder.make_model(builder.make_env(folder=folder.path))
    if buffer := replay_beside(spec.trained_agent):
        print(f"Loading {buffer}")
        model.load_replay_buffer(buffer, truncate_last_traj=spec.truncate_last_trajectory)
    if model.tensorboard_log:
        model.set_logger(numbered_logger(model.tensorboard_log, type(model).__name__, spec.verbose))
    return model


def _restored_model(builder: Builder, stored: RunFolder, manifest: Manifest) -> Any:
    spec, env = builder.spec, builder.make_env(folder=stored.path, append=True)
    unsaved = {name: value for name, value in spec.entry.given.items() if name in ("bf16", "compile")}
    model = restore(
        stored.checkpoints, manifest, builder.algorithm, env, device=spec.device, verbose=spec.verbose, **unsaved
    )
    continue_logs(model, stored.path, manifest["run"])
    if spec.minutes is None:
        print(f"Resuming at step {model.num_timesteps} of {spec.n_timesteps}")
    else:
        spent = spent_budget(spec, model) / 60
        print(f"Resuming at step {model.num_timesteps}, after {spent:.2f} of {describe_budget(spec)}")
    return model


def _check_record(spec: RunSpec) -> None:
    """Checks that the settings can be saved. A Python config may hold a lambda or a class that can't be read back."""
    for key, value in spec.entry.given.items():
        try:
            yaml.load(yaml.dump(value), yaml.UnsafeLoader)
        except (yaml.YAMLError, TypeError) as error:
            problem = f"{key} can't be stored, so the run couldn't be resumed or scored. Define it in a module instead"
            if key in SCHEDULES:
                raise ValueError(f"{spec.conf_file}: {problem}") from error
            warnings.warn(problem, stacklevel=2)


def _train(spec: RunSpec, folder: RunFolder, model: Any, callbacks: Sequence[BaseCallback], resumed: bool) -> None:
    print(f"Network: {describe(model)}", flush=True)
    progress = ProgressBarCallback() if spec.minutes is None else SecondsBar(spec)
    if spec.minutes is not None:
        callbacks = [StopTrainingOnMinutes(spec.minutes, spec.clock), *callbacks]
    elif not resumed or seconds_trained(model):  # timing only the resumed part would understate the total
        callbacks = [Stopwatch(), *callbacks]
    if resumed:
        plan_total(model, spec.n_timesteps)  # so that schedules are stretched over a larger budget
    logging = {} if spec.log_interval == -1 else {"log_interval": spec.log_interval if spec.log_interval > 0 else None}
    try:
        with closing(model.env):
            model.learn(
                spec.n_timesteps - (model.num_timesteps if resumed else 0),
                callback=[*callbacks, StatusLine(spec), *([progress] if spec.progress else [])],
                reset_num_timesteps=not resumed,
                **logging,
            )
    except KeyboardInterrupt:
        if spec.save_freq > 0:
            print(f"Stopped. To carry on: sb3-dtqn train --resume {shlex.quote(str(folder.path))}")
        else:
            _save_final(spec, folder, model)
        raise
    finally:
        if hasattr(progress, "pbar"):
            progress.pbar.close()
    _save_final(spec, folder, model)


def _save_final(spec: RunSpec, folder: RunFolder, model: Any) -> None:
    if spec.save_replay_buffer and isinstance(model, OffPolicyAlgorithm):
        with atomic_write(folder.buffer_file) as file:
            model.save_replay_buffer(file)
    folder.save_statistics(model)
    record_time(spec, model, folder)
    with atomic_write(folder.final_model) as file:  # written last, since it marks the run as finished
        model.save(file)
    print(f"Saved to {folder.path}. To score it: sb3-dtqn eval {shlex.quote(str(folder.path))}")


def _tracked(spec: RunSpec) -> RunSpec:
    """Starts a run on Weights & Biases, which reads the TensorBoard log, as the zoo's ``--track`` does."""
    try:
        import wandb
    except ImportError as error:
        raise ValueError("--track needs Weights & Biases: pip install wandb") from error
    name = f"{spec.env}__{spec.algo}__{spec.seed}__{int(time.time())}"
    place = dict(project=spec.wandb_project_name, entity=spec.wandb_entity, group=spec.wandb_group)
    config = {**spec.as_flags(), "saved_hyperparams": spec.entry.given}
    uploads = dict(sync_tensorboard=True, monitor_gym=True, save_code=True)
    wandb.init(name=name, tags=list(spec.wandb_tags), config=config, **place, **uploads)
    return spec.but(tensorboard_log=str(Path("runs", name).resolve()))
