"""A trained agent in one ``.safetensors`` file: tensors, and a record in JSON. docs/formats.md has the layout."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, get_origin
from zipfile import BadZipFile

import numpy as np
import safetensors.torch
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn.actions import Choices
from sb3_dtqn.agents.trust import with_trusted_classes
from sb3_dtqn.checks import check_choice, check_format
from sb3_dtqn.config.values import from_json, to_json
from sb3_dtqn.evaluation.published import game_name
from sb3_dtqn.migrations.models import upgrade_agent_settings, with_older_head
from sb3_dtqn.migrations.sprites import upgrade_sprites
from sb3_dtqn.sb3.models import saved_attribute
from sb3_dtqn.spaces import categories, parts_of

FORMAT = 3
SUFFIX = ".safetensors"
ALGORITHMS = ("dtqn", "dqn")
NO_ENV = ""  # in place of the id of an environment that had none
_PACKAGE = Path(__file__).parents[1]
# A wheel holds the trained agents inside the package; a checkout holds them beside it.
_TRAINED = _PACKAGE / "trained" if (_PACKAGE / "trained").is_dir() else _PACKAGE.parent / "agents"
NETWORK, STATISTICS = "q_net.", "normalize."  # prefixes of the tensors' names
LEGALITY, REWARDS = "legality.", "rewards."

Tensors = dict[str, th.Tensor]


@dataclass(frozen=True)
class Record:
    """Everything that an agent's file holds besides its tensors."""

    env: str
    algo: str
    steps: int
    settings: dict[str, Any]  # an entry of a config, in plain values
    observations: dict[str, list[int]]  # as ``shapes`` gives them
    n_actions: int
    gym_packages: list[str]  # only shown to the user, who decides what is imported
    choices: list[list[int]]  # each choice's first option and its number of options; empty before format 3
    categories: dict[str, list[list[int]]]  # the same for the observation's discrete parts

    def check_sees(self, space: spaces.Space) -> None:
        """Raises if the observation's discrete parts differ from those that the agent was trained on.

        They are one-hot encoded, so different categories may fit the weights and yet mean something else.
        """
        for key, own in self.categories.items():
            if key in parts_of(space) and categories(part := parts_of(space)[key]) != own:
                starts, sizes = np.transpose(own).tolist()
                raise ValueError(f"the agent sees categories of sizes {sizes} that start at {starts}, not {part}")

    def plays(self, space: spaces.Space) -> bool:
        """Whether the agent's Q-value columns mean the same in this action space, as far as the record shows."""
        theirs = choices_of(space)
        # A choice that refers to a list can change its size. Only the network knows which do, so here only the first
        # options are compared.
        if len(self.choices) == len(theirs) == 1 or (self.settings.get("policy_kwargs") or {}).get("picks"):
            return all(own[0] == other[0] for own, other in zip(self.choices, theirs, strict=False))
        return self.choices in ([], theirs)

    def trusted_settings(self, path: str | Path, packages: Collection[str]) -> dict[str, Any]:
        try:
            return with_trusted_classes(self.settings, self.env, packages)
        except ValueError as error:
            raise ValueError(f"{path} is refused, since an agent's file may not run code: {error}") from None


def is_agent_file(path: str | Path) -> bool:
    return Path(path).suffix.lower() == SUFFIX


def find_agent(path: Any) -> Any:
    """Resolves a packaged agent's name, such as ``trained/Breakout``, to its file. Any other path is unchanged."""
    if not str(path).startswith("trained/") or Path(path).exists() or is_agent_file(path):
        return path
    packaged = {f"trained/{game_name(file.stem)}": str(file) for file in sorted(_TRAINED.glob(f"*{SUFFIX}"))}
    check_choice("A packaged agent", str(path), packaged)
    return packaged[str(path)]


def agent_name(path: str | Path) -> str:
    """Returns a name such as ``trained/Breakout`` for a packaged agent, and the file's name for any other."""
    file = Path(path)
    return f"trained/{game_name(file.stem)}" if file.parent == _TRAINED.resolve() else file.name


def encode(record: Record, tensors: Tensors) -> bytes:
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=th.contiguous_format) for name, tensor in tensors.items()
    }
    # Only the top-level names are sorted, since the order of keys inside a setting may matter to an environment.
    record = replace(record, settings=dict(sorted(record.settings.items())))
    text = json.dumps({"format": FORMAT, **to_json(asdict(record))})
    content = safetensors.torch.save(tensors, {"sb3_dtqn": text, "sha256": _checksum(text, tensors, FORMAT)})
    # safetensors writes the metadata in a random order. Sorting it makes the same agent always give the same bytes.
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return content[:8] + header.encode().ljust(end - 8) + content[end:]


def read(path: str | Path) -> tuple[Record, Tensors]:
    if not Path(path).is_file():
        raise ValueError(f"There is no file {path}")
    if Path(path).suffix == ".zip":
        raise ValueError(f"{path} is one of SB3's own files: open it with DTQN.load or DQN.load")
    damaged = f"{path} is damaged, cut off or no safetensors file: download or export it again"
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "sb3_dtqn" not in metadata:
                raise ValueError(f"{path} holds tensors, but no agent: write it with save_agent or `sb3-dtqn export`")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        stored = from_json(json.loads(metadata["sb3_dtqn"]))
        check_format(str(path), stored["format"], FORMAT)
        if stored["format"] < 3:
            stored.update(choices=[], categories={})
        record = Record(**{field.name: stored[field.name] for field in fields(Record)})
    except (safetensors.SafetensorError, json.JSONDecodeError, RecursionError, KeyError, TypeError) as error:
        raise ValueError(f"{damaged} ({error})") from error
    if metadata.get("sha256") != _checksum(metadata["sb3_dtqn"], tensors, stored["format"]):
        raise ValueError(f"{damaged} (its checksum is wrong)")
    for field in fields(Record):
        if not isinstance(getattr(record, field.name), get_origin(field.type) or field.type):  # type: ignore[arg-type]
            raise ValueError(f"{damaged} (its {field.name} is of the wrong type)")
    if "policy" not in record.settings:
        raise ValueError(f"{damaged} (its settings name no policy)")
    check_choice(f"The algorithm of {path}", record.algo, ALGORITHMS)
    for name, tensor in tensors.items():
        # Infinity is refused only in weights and biases, since a module's buffer may hold an infinite bound.
        if tensor.isnan().any() or (name.endswith((".weight", ".bias")) and tensor.isinf().any()):
            raise ValueError(
                f"{path} has weights that aren't finite, in {name}: save the agent from before it diverged"
            )
    settings = upgrade_agent_settings(record.settings, stored["format"])
    if stored["format"] < 3:
        settings = upgrade_sprites(settings, record.env)
        if record.algo == "dtqn" and str(settings["policy"]).startswith("sb3_dtqn."):
            settings["policy_kwargs"] = with_older_head(settings.get("policy_kwargs"))  # the action space is unknown
    return replace(record, settings=settings), tensors


def steps_of(path: str | Path) -> int | None:
    """Returns the number of training steps behind an agent's file or SB3 model, or None if it can't be read."""
    try:
        return read(path)[0].steps if is_agent_file(path) else saved_attribute(Path(path), "num_timesteps")
    except (OSError, KeyError, ValueError, BadZipFile):  # loading it will say what is wrong
        return None


def check_types(stored: Tensors, wanted: Tensors) -> None:
    """Raises if a stored tensor is floating-point where the wanted one isn't, or the reverse.

    Before format 3 the checksum didn't cover dtypes, and PyTorch silently converts whatever it loads.
    """
    for name in stored.keys() & wanted.keys():
        if stored[name].is_floating_point() != wanted[name].is_floating_point():
            raise ValueError(f"it is damaged, as {name} has the type {stored[name].dtype}: download or export it again")


def _checksum(text: str, tensors: Tensors, version: int) -> str:
    """Hashes the record and the tensors. safetensors has no checksum, so a flipped bit would go unnoticed."""
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        label = f"{name} {tensor.dtype} {list(tensor.shape)}" if version >= 3 else name
        digest.update(label.encode() + tensor.reshape(-1).view(th.uint8).numpy().tobytes())
    return digest.hexdigest()


def shapes(space: spaces.Space) -> dict[str, list[int]]:
    """The shape under each key of a Dict. Any other space has the one key ``""``."""
    return {key: [int(side) for side in part.shape or ()] for key, part in parts_of(space).items()}


def choices_of(space: spaces.Space) -> list[list[int]]:
    choices = Choices(space)
    return np.stack([choices.starts, choices.sizes], axis=1).tolist()


def categories_of(space: spaces.Space) -> dict[str, list[list[int]]]:
    return {key: categories(part) for key, part in parts_of(space).items() if categories(part)}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def statistics_of(normalize: VecNormalize | None) -> Tensors:
    """Returns ``VecNormalize``'s observation statistics as tensors, or nothing if observations aren't normalised."""
    return {name: th.as_tensor(getattr(*place), dtype=th.float64) for name, place in _places(normalize).items()}


def restore_statistics(normalize: VecNormalize | None, tensors: Tensors) -> None:
    stored, wanted = under(STATISTICS, tensors), statistics_of(normalize)
    if {name: each.shape for name, each in stored.items()} != {name: each.shape for name, each in wanted.items()}:
        raise ValueError(
            "the agent and this run don't normalise observations alike: give the run the agent's normalize"
        )
    check_types(stored, wanted)
    for name, (running, attribute) in _places(normalize).items():
        setattr(running, attribute, stored[name].numpy().copy()[()])


def _places(normalize: VecNormalize | None) -> dict[str, tuple[Any, str]]:
    if normalize is None or not normalize.norm_obs:
        return {}
    parts = normalize.obs_rms if isinstance(normalize.obs_rms, dict) else {"": normalize.obs_rms}
    return {
        f"{name}.{key}".rstrip("."): (part, name) for key, part in parts.items() for name in ("mean", "var", "count")
    }
