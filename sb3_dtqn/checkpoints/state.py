"""Saving a model in training to a checkpoint folder, and bringing it back."""

import pickle
import random
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv

from sb3_dtqn.checkpoints.folder import CheckpointFolder, DamagedCheckpointError, Entry, Manifest
from sb3_dtqn.checks import check_flag
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.replay.store import Chunk, StepStore
from sb3_dtqn.sb3.episodes import attach_buffer

Model = TypeVar("Model", bound=BaseAlgorithm)

_CHUNK_HEADER = struct.Struct("<4Q")  # first step, offset, bytes of rows, bytes of frames
_NORMALIZE_STATISTICS = ("obs_rms", "ret_rms")


@dataclass
class Saved:
    """A model's most recent checkpoint, whose replay files the next checkpoint reuses."""

    root: Path
    step: int
    store: StepStore | None
    replay: list[Entry]


_last_saved: WeakKeyDictionary[BaseAlgorithm, Saved] = WeakKeyDictionary()


def last_saved(model: BaseAlgorithm, folder: CheckpointFolder) -> Saved | None:
    saved = _last_saved.get(model)
    return saved if saved and saved.root == folder.root and saved.step <= model.num_timesteps else None


def save_checkpoint(model: BaseAlgorithm, folder: CheckpointFolder, keep: int, run: dict[str, Any]) -> None:
    """Writes a checkpoint and prunes all but the last ``keep``. ``run`` is extra data to store in the manifest."""
    step, normalize = model.num_timesteps, model.get_vec_normalize_env()
    buffer = getattr(model, "replay_buffer", None)  # between rollouts, an on-policy model holds no steps
    state: dict[str, Any] = {
        "random": _get_random_states(model),
        "normalize": {name: getattr(normalize, name) for name in _NORMALIZE_STATISTICS if hasattr(normalize, name)},
    }
    if isinstance(buffer, SequentialReplayBuffer):
        store, state["buffer_settings"], state["priorities"] = buffer.store, buffer.settings(), buffer.priorities
        state["gaps"], state["is_new"] = buffer.gaps[: buffer.size()], buffer.is_new[: buffer.size()]
    else:
        store, state["buffer"] = None, buffer

    state_entry: Entry = {}
    model_entry: Entry = {}
    with folder.write(folder.inner / f"{step}.state", state_entry) as file:
        pickle.dump(state, file, protocol=5)
    replay = [] if store is None else _write_replay(store, folder, step, last_saved(model, folder))
    with folder.write(folder.model_path(step), model_entry) as file:
        model.save(file)
    folder.commit(step, model=model_entry, state=state_entry, replay=replay, run=run)
    _last_saved[model] = Saved(folder.root, step, store, replay)
    folder.prune(step, keep)


def _write_replay(store: StepStore, folder: CheckpointFolder, step: int, saved: Saved | None) -> list[Entry]:
    """Writes the steps that are new since ``saved``. Returns all the files that rebuild the store."""
    earlier = saved.replay if saved and saved.store is store else []
    paths = [(folder.root / old["name"], old["size"]) for old in earlier]
    if not all(path.is_file() and path.stat().st_size == size for path, size in paths):
        earlier = []  # write the whole store again, since a lost file would break every later checkpoint
    entry: Entry = {"end": store.end}
    with folder.write(folder.inner / f"{step}.replay", entry) as file:
        for first_step, offset, rows, frames in store.chunks(since=earlier[-1]["end"] if earlier else 0):
            file.writelines([_CHUNK_HEADER.pack(first_step, offset, len(rows), len(frames)), rows, frames])
    oldest_needed = store.start - store.start % store.segment_steps
    return [*(old for old in earlier if old["end"] > oldest_needed), entry]


def _read_chunks(path: Path) -> Iterator[Chunk]:
    with open(path, "rb") as file:
        while header := file.read(_CHUNK_HEADER.size):
            first_step, offset, n_rows, n_frames = _CHUNK_HEADER.unpack(header)
            yield Chunk(first_step, offset, file.read(n_rows), file.read(n_frames))


def newest_sound(folder: CheckpointFolder, model_only: bool = False) -> Manifest:
    steps = folder.steps()
    if not steps:
        raise ValueError(f"There is no checkpoint in {folder.root}")
    for step in steps:
        try:
            return folder.read(step, model_only=model_only)
        except DamagedCheckpointError as error:
            warnings.warn(f"Passing over checkpoint {step} in {folder.root}: {error}", stacklevel=2)
    raise ValueError(f"Every checkpoint in {folder.root} is damaged. Restore the files named above, or start a new run")


def load_checkpoint(path: str | Path, algorithm: type[Model], env: GymEnv, **kwargs: Any) -> Model:
    """The model of the newest sound checkpoint, with its replay buffer and random generators. Runs pickled code.

    Carry on with ``model.learn(budget - model.num_timesteps, callback=..., reset_num_timesteps=False)``.

    :param path: the ``save_path`` of a :class:`ResumableCheckpointCallback`
    :param algorithm: the model's class, such as ``DQN``
    :param env: an environment like the one it trained on. It starts a fresh episode.
    :param kwargs: passed to ``algorithm.load``
    """
    if not (isinstance(algorithm, type) and issubclass(algorithm, BaseAlgorithm)):
        raise ValueError(f"algorithm must be the model's class, such as DTQN or DQN, not {algorithm!r}")
    if env is None:
        raise ValueError("load_checkpoint needs an env to train on. For the model alone, load its rl_model_*.zip")
    for name in ("force_reset", "print_system_info"):
        check_flag(name, kwargs.get(name))
    folder = CheckpointFolder(path)
    return restore(folder, newest_sound(folder), algorithm, env, **kwargs)


def restore(folder: CheckpointFolder, manifest: Manifest, algorithm: type[Model], env: GymEnv, **kwargs: Any) -> Model:
    if "buffer_size" in kwargs:
        raise ValueError("A checkpoint's replay buffer keeps its size: leave buffer_size out")
    model = algorithm.load(folder.root / manifest["model"]["name"], env=env, **kwargs)
    with open(folder.root / manifest["state"]["name"], "rb") as file:
        state = pickle.load(file)

    store = _restore_buffer(model, folder, manifest, state) if hasattr(model, "replay_buffer") else None

    normalize = model.get_vec_normalize_env()
    if bool(state["normalize"]) != (normalize is not None):
        raise ValueError(
            "Either the checkpoint or this environment, but not both, is under VecNormalize: use the same wrappers"
        )
    if normalize is not None:
        vars(normalize).update(state["normalize"])

    _set_random_states(model, state["random"])
    assert model.env is not None
    model.env.seed(int(np.random.SeedSequence([model.seed or 0, model.num_timesteps]).generate_state(1)[0]) // 2)
    _last_saved[model] = Saved(folder.root, model.num_timesteps, store, manifest["replay"])
    return model


def _restore_buffer(
    model: Any, folder: CheckpointFolder, manifest: Manifest, state: dict[str, Any]
) -> StepStore | None:
    store = None
    if "buffer" in state:
        buffer = state["buffer"]
    else:
        assert isinstance(model.replay_buffer, SequentialReplayBuffer)
        buffer = type(model.replay_buffer).from_settings(state["buffer_settings"], model)
        for entry in manifest["replay"]:
            for chunk in _read_chunks(folder.root / entry["name"]):
                buffer.restore(chunk)
        store, buffer.priorities = buffer.store, state["priorities"]
        buffer.gaps[: buffer.size()] = state.get("gaps", np.inf)  # gaps that weren't saved are measured again
        buffer.is_new[: buffer.size()] = state.get("is_new", False)
    if buffer.n_envs != model.n_envs:
        raise ValueError(
            f"This checkpoint's replay buffer is laid out for {buffer.n_envs} environments, not {model.n_envs}"
        )
    attach_buffer(model, buffer)
    return store


def _get_random_states(model: BaseAlgorithm) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "actions": model.action_space.np_random.bit_generator.state,
        "torch": th.get_rng_state().numpy(),
        "cuda": th.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None,
    }


def _set_random_states(model: BaseAlgorithm, states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    model.action_space.np_random.bit_generator.state = states["actions"]
    th.set_rng_state(th.from_numpy(states["torch"]))
    if states["cuda"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(th.from_numpy(states["cuda"]), model.device)


@contextmanager
def keeping_random_states() -> Iterator[None]:
    """Restores the global random states on exit. Building a model reseeds them, which would disturb other training."""
    python, numpy = random.getstate(), np.random.get_state()
    with th.random.fork_rng(range(th.cuda.device_count()) if th.cuda.is_initialized() else []):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
