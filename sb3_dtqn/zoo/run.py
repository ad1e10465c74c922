"""One run in one folder, laid out as the zoo lays it out: from its start, or from where it stopped."""

import shlex
import shutil
import sys
import time
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dtqn.callbacks.evaluation import EpisodeEvalCallback, StepEvalCallback
from sb3_dtqn.callbacks.minutes import StopTrainingOnMinutes, Stopwatch, seconds_trained
from sb3_dtqn.checkpoints.folder import CheckpointFolder, Manifest
from sb3_dtqn.checkpoints.state import newest_sound, restore
from sb3_dtqn.checks import check_format
from sb3_dtqn.compat.logs import numbered_logger
from sb3_dtqn.compat.zoo import latest_run_number, model_steps
from sb3_dtqn.files import atomic_write
from sb3_dtqn.zoo.budget import SecondsBar, check_budget, describe_budget, record_time, spent_budget
from sb3_dtqn.zoo.build import SCHEDULES, Builder
from sb3_dtqn.zoo.configs import apply_flags
from sb3_dtqn.zoo.extension import check_extension, describe_schedules, reopen, with_budget
from sb3_dtqn.zoo.logs import RunCheckpointCallback, continue_logs, save_normalization
from sb3_dtqn.zoo.pretrained import replay_beside
from sb3_dtqn.zoo.runs import RunFolder, describe
from sb3_dtqn.zoo.spec import FORMAT, RunSpec, copied


def run(spec: RunSpec, callbacks: Sequence[BaseCallback] = ()) -> Path:
    """Trains it in a new numbered folder, which it returns."""
    print(f"{'=' * 10} {spec.env} {'=' * 10}\nSeed: {spec.seed}\nConfig: {spec.conf_file}")
    _check_record(spec)
    if spec.track:
        spec = _tracked(spec)
    builder, folder = Builder(spec), _new_folder(spec)
    try:
        with _locked(folder):
            callbacks = _callbacks(builder, folder, callbacks)
            model = _fresh_model(builder, folder)
            _write_record(spec, folder)
            _train(spec, folder, model, callbacks, resumed=False)
    finally:
        if not (folder / spec.env_name / "args.yml").exists():  # or `enjoy` would take it for the latest run
            shutil.rmtree(folder, ignore_errors=True)
    return folder


def resume(
    path: str | Path,
    callbacks: Sequence[BaseCallback] = (),
    *,
    n_timesteps: int = -1,
    minutes: float | None = None,
    clock: str | None = None,
    **machine: Any,
) -> None:
    """Carries a run on to its budget, or to a larger one that is given as a new total.

    ``machine`` replaces fields that change no result, such as ``device``.
    """
    check_budget(n_timesteps, minutes, clock)
    stored = RunFolder(path)
    check_format(f"The run in {path}", stored.args.get("sb3_dtqn_format", 0), FORMAT)
    if "sb3_dtqn_format" not in stored.args or stored.args["save_freq"] <= 0:
        raise ValueError(
            f"{path} wasn't trained with our checkpoints. To train on from its weights alone, use -i MODEL.zip "
            "with the run's --algo and --conf-file"
        )
    # What it began with isn't checked again: a run carries on as it was, whatever today's checks would say.
    begun = RunSpec(settings=apply_flags(stored.config, stored.args), **RunSpec.options_in(stored.args))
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
        spec = replace(wanted, **RunSpec.options_in(machine))
        if manifest is not None:  # it holds the network, and the model that the run began from may be gone
            settings = {key: value for key, value in spec.settings.items() if key not in ("policy", "policy_kwargs")}
            spec = replace(spec, settings=settings, trained_agent="")
        builder = Builder(_tracked(spec) if spec.track else spec)
        callbacks = _callbacks(builder, stored.path, callbacks)
        if manifest is None:
            print("The run has no checkpoint yet, so it starts again")
        model = _fresh_model(builder, stored.path) if manifest is None else _restored_model(builder, stored, manifest)
        if extends:
            if manifest is not None:
                print(describe_schedules(model, callbacks, begun, wanted))
            _extend(stored, wanted, manifest["step"] if manifest else 0)
        _train(spec, stored.path, model, callbacks, resumed=manifest is not None)


def _extend(stored: RunFolder, new: RunSpec, step: int) -> None:
    """Records the new budget last, so that after a crash the same command does the rest."""
    if step:
        new = replace(new, extended_at=(*new.extended_at, step))
    if stored.final_model.exists():
        reopen(stored, step)
    commands = stored.settings_path / "command.txt"
    _write_record(new, stored.path, f"{commands.read_text('utf-8')}\n" if commands.exists() else "")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = CheckpointFolder(folder).lock()
    try:
        yield
    finally:
        lock.release(force=True)  # an exception leaves the checkpoint callback's hold on it


def _check_nothing_is_missing(stored: RunFolder) -> None:
    """A checkpoint's state is written before its model, so a model without one means that files were deleted."""
    checkpoints, steps = stored.checkpoints, model_steps(stored.path)
    unfinished = [int(state.stem) for state in checkpoints.inner.glob("*.state") if state.stem.isdigit()]
    if not checkpoints.steps() and (len(steps) > 1 or set(steps) - set(unfinished)):
        newest = checkpoints.model_path(max(steps))
        raise ValueError(
            f"The checkpoints in {checkpoints.inner} are missing, and starting again would overwrite the run's models. "
            f"Restore that folder, or begin a new run from the weights with -i {shlex.quote(str(newest))}"
        )


def _new_folder(spec: RunSpec) -> Path:
    spec.runs_folder.mkdir(parents=True, exist_ok=True)
    number, suffix = latest_run_number(spec.runs_folder, spec.env), f"_{uuid.uuid4()}" if spec.uuid else ""
    while True:  # another process may be taking the same number
        number += 1
        try:
            (folder := spec.runs_folder / f"{spec.env_name}_{number}{suffix}").mkdir()
        except FileExistsError:
            continue
        return folder


def _callbacks(builder: Builder, folder: Path, added: Sequence[BaseCallback]) -> list[BaseCallback]:
    spec, callbacks = builder.spec, [*added, *builder.callbacks]
    if spec.eval_freq > 0 and not any(isinstance(callback, EpisodeEvalCallback) for callback in callbacks):
        callbacks.append(StepEvalCallback(eval_freq=spec.eval_freq, n_eval_episodes=spec.eval_episodes))
    if evaluation := builder.give_evaluation_env(callbacks):
        evaluation.best_model_save_path = evaluation.best_model_save_path or folder
        evaluation.log_path = evaluation.log_path or folder
    if spec.save_freq > 0:
        callbacks.append(RunCheckpointCallback(spec.save_freq, str(folder), str(folder / spec.env_name)))
    return callbacks


def _fresh_model(builder: Builder, folder: Path) -> Any:
    spec, model = builder.spec, builder.make_model(builder.make_env(folder=folder))
    if buffer := replay_beside(spec.trained_agent):
        print(f"Loading {buffer}")
        model.load_replay_buffer(buffer, truncate_last_traj=spec.truncate_last_trajectory)
    if model.tensorboard_log:
        model.set_logger(numbered_logger(model.tensorboard_log, type(model).__name__, spec.verbose))
    return model


def _restored_model(builder: Builder, stored: RunFolder, manifest: Manifest) -> Any:
    spec, env = builder.spec, builder.make_env(folder=stored.path, append=True)
    unsaved = {name: spec.settings[name] for name in ("bf16", "compile") if name in spec.settings}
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
    """A Python config may hold a lambda or a class of its own, which no later process could read back."""
    for key, value in copied(spec.settings).items():
        try:
            yaml.load(yaml.dump(value), yaml.UnsafeLoader)
        except (yaml.YAMLError, TypeError) as error:
            problem = f"{key} can't be stored, so the run couldn't be resumed or scored. Define it in a module instead"
            if key in SCHEDULES:
                raise ValueError(f"{spec.conf_file}: {problem}") from error
            warnings.warn(problem, stacklevel=2)


def _write_record(spec: RunSpec, folder: Path, earlier_commands: str = "") -> None:
    settings, flags = (OrderedDict(sorted(each.items())) for each in (copied(spec.settings), spec.as_flags()))
    commands = earlier_commands + shlex.join(sys.orig_argv)
    files = {"command.txt": commands, "config.yml": yaml.dump(settings), "args.yml": yaml.dump(flags)}
    for name, text in files.items():  # args.yml last: it makes the folder a run
        with atomic_write(folder / spec.env_name / name) as file:
            file.write(text.encode(errors="backslashreplace"))
    print(f"Log path: {folder}")


def _train(spec: RunSpec, folder: Path, model: Any, callbacks: Sequence[BaseCallback], resumed: bool) -> None:
    print(f"Network: {describe(model)}", flush=True)
    progress = ProgressBarCallback() if spec.minutes is None else SecondsBar(spec)
    if spec.minutes is not None:
        callbacks = [StopTrainingOnMinutes(spec.minutes, spec.clock), *callbacks]
    elif not resumed or seconds_trained(model):  # part of a run's time would pass for all of it
        callbacks = [Stopwatch(), *callbacks]
    logging = {} if spec.log_interval == -1 else {"log_interval": spec.log_interval if spec.log_interval > 0 else None}
    try:
        with closing(model.env):
            model.learn(
                spec.n_timesteps - (model.num_timesteps if resumed else 0),
                callback=[*callbacks, *([progress] if spec.progress else [])],
                reset_num_timesteps=not resumed,
                **logging,
            )
    except KeyboardInterrupt:
        if spec.save_freq > 0:
            print(f"Stopped. To carry on: sb3-dtqn train --resume {shlex.quote(str(folder))}")
        else:
            _save_final(spec, folder, model)
        raise
    finally:
        if hasattr(progress, "pbar"):
            progress.pbar.close()
    _save_final(spec, folder, model)


def _save_final(spec: RunSpec, folder: Path, model: Any) -> None:
    if spec.save_replay_buffer and isinstance(model, OffPolicyAlgorithm):
        with atomic_write(folder / "replay_buffer.pkl") as file:
            model.save_replay_buffer(file)
    if (normalize := model.get_vec_normalize_env()) is not None:
        save_normalization(normalize, folder / spec.env_name)
    record_time(spec, model, folder)
    with atomic_write(folder / f"{spec.env_name}.zip") as file:  # last: it marks the run as finished
        model.save(file)
    print(f"Saved to {folder}. To score it: sb3-dtqn eval {shlex.quote(str(folder))}")


def _tracked(spec: RunSpec) -> RunSpec:
    """Starts a run on Weights & Biases, which reads the TensorBoard log, as the zoo's ``--track`` does."""
    try:
        import wandb
    except ImportError as error:
        raise ValueError("--track needs Weights & Biases: pip install wandb") from error
    name = f"{spec.env}__{spec.algo}__{spec.seed}__{int(time.time())}"
    place = dict(project=spec.wandb_project_name, entity=spec.wandb_entity, group=spec.wandb_group)
    config = {**spec.as_flags(), "saved_hyperparams": copied(spec.settings)}
    uploads = dict(sync_tensorboard=True, monitor_gym=True, save_code=True)
    wandb.init(name=name, tags=list(spec.wandb_tags), config=config, **place, **uploads)
    return replace(spec, tensorboard_log=str(Path("runs", name).resolve()))
