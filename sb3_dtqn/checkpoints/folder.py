"""The files of a run's checkpoints. A checkpoint exists once its manifest does; docs/formats.md has the format."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from sb3_dtqn.checks import check_format
from sb3_dtqn.files import PARTIAL_SUFFIX, atomic_write

FORMAT = 1
Entry = dict[str, Any]  # a file's name, size and CRC-32
Manifest = dict[str, Any]


class DamagedCheckpointError(ValueError):
    pass


def _crc32(path: Path) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _entries(manifest: Manifest) -> list[Entry]:
    return [manifest["model"], manifest["state"], *manifest["replay"]]


def _remove(*paths: Path) -> None:
    """Removes files in order. If Windows refuses one that a reader has open, the rest wait for the next checkpoint."""
    with suppress(PermissionError):
        for path in paths:
            path.unlink(missing_ok=True)


class CheckpointFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).resolve()
        self.inner = self.root / "checkpoints"

    def lock(self) -> BaseFileLock:
        """Locks out other processes until the returned lock is released or garbage-collected, or this process dies."""
        self.inner.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.inner / "lock", is_singleton=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise ValueError(
                f"Another process is training in {self.root}: stop it first, or use another folder"
            ) from None
        return lock

    def steps(self) -> list[int]:
        """The steps of all checkpoints, including damaged ones, newest first."""
        return sorted((int(path.stem) for path in self.inner.glob("*.json") if path.stem.isdigit()), reverse=True)

    def model_path(self, step: int) -> Path:
        return self.root / f"rl_model_{step}_steps.zip"

    def keep_model(self, step: int) -> None:
        """Spares this checkpoint's model when the rest of it is pruned."""
        with atomic_write(self.inner / f"{step}.keep"):
            pass

    def is_kept(self, step: int) -> bool:
        return (self.inner / f"{step}.keep").exists() and self.model_path(step).exists()

    @contextmanager
    def write(self, path: Path, entry: Entry) -> Iterator[BufferedWriter]:
        """Writes one file of a checkpoint, and fills in its entry for the manifest."""
        with atomic_write(path) as file:
            yield file
        entry.update(name=path.relative_to(self.root).as_posix(), size=path.stat().st_size, crc32=_crc32(path))

    def commit(self, step: int, **manifest: Any) -> None:
        with atomic_write(self.inner / f"{step}.json") as file:
            file.write(json.dumps({"format": FORMAT, "step": step, **manifest}, indent=1).encode())

    def read(self, step: int, verify: bool = True, model_only: bool = False) -> Manifest:
        """Returns a checkpoint's manifest, after checking its files' sizes and checksums if ``verify`` is set.

        :param model_only: check only the model, and ignore damage to the files that only training needs
        """
        try:
            manifest = json.loads((self.inner / f"{step}.json").read_bytes())
            version = int(manifest["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"its manifest can't be read ({error})") from error
        check_format(f"Checkpoint {step} in {self.root}", version, FORMAT)
        try:
            for entry in [manifest["model"]] if model_only else _entries(manifest):
                path, size, crc = self.root / entry["name"], entry["size"], entry["crc32"]
                if verify and not (path.is_file() and path.stat().st_size == size and _crc32(path) == crc):
                    raise DamagedCheckpointError(f"{entry['name']} is missing or has changed")
        except (KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"its manifest is incomplete ({error})") from error
        return manifest

    def prune(self, newest: int, keep: int) -> None:
        """Removes all but the last ``keep`` checkpoints up to step ``newest``.

        Checkpoints after ``newest`` are removed too, since they exist only if a resume skipped them as damaged.
        """
        needed, kept = set(), 0
        for step in self.steps():
            try:
                if step <= newest and kept < keep:
                    needed |= {self.root / entry["name"] for entry in _entries(self.read(step, verify=False))}
                    kept += 1
                    continue
            except DamagedCheckpointError:
                pass
            _remove(self.inner / f"{step}.json")
        for state in self.inner.glob("*.state"):
            # The state file is written first and removed last, because it shows that we wrote that step's zip and so
            # may remove it.
            if state not in needed and state.stem.isdigit():
                model = self.model_path(int(state.stem))
                models = [] if state.with_suffix(".keep").exists() else [model]
                _remove(*models, model.with_name(model.name + PARTIAL_SUFFIX), state)
        for path in {*self.inner.glob("*.replay"), *self.inner.glob(f"*{PARTIAL_SUFFIX}")} - needed:
            _remove(path)
