"""Writing a run's agent to a ``.safetensors`` file."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_dtqn.actions import Choices
from sb3_dtqn.agents import layout
from sb3_dtqn.agents.file import AgentFile
from sb3_dtqn.agents.layout import NETWORK, STATISTICS, Record, shapes
from sb3_dtqn.agents.pretrained import OPTIMIZER, as_named, network_of
from sb3_dtqn.agents.trust import foreign_modules
from sb3_dtqn.checks import check_choice
from sb3_dtqn.config.entry import apply_flags
from sb3_dtqn.config.stored import plain
from sb3_dtqn.files import atomic_write
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.runs.folder import RunFolder

# They change nothing in how an agent plays, and most can hold code.
_LEFT_OUT = (
    "callback monitor_kwargs learning_rate n_timesteps n_envs bf16 compile "
    "replay_buffer_class replay_buffer_kwargs optimize_memory_usage"
)


def write_agent(
    trained: RunFolder | AgentFile, model_path: Path, path: str | Path, gym_packages: Collection[str] = ()
) -> None:
    """Writes the file only once a draft of it has rebuilt the network, with these packages and the run's."""
    if isinstance(trained, AgentFile):
        raise ValueError(f"{trained.path} is in that format already: copy it, or export it to a file ending in .onnx")
    check_choice("To export as .safetensors, the run's algorithm", trained.args["algo"], layout.ALGORITHMS)
    env = trained.make_env()
    model: Any = trained.load_model(model_path, "cpu")
    normalize = unwrap_vec_normalize(env)
    env.close()
    settings = _settings(trained, model, normalize)
    packages = list(dict.fromkeys([*trained.args["gym_packages"], *gym_packages, *foreign_modules(settings)]))
    observations, n_actions = shapes(model.observation_space), Choices(model.action_space).n_columns
    record = Record(
        str(trained.args["env"]), trained.args["algo"], model.num_timesteps, settings, observations, n_actions, packages
    )
    parts = {NETWORK: model.q_net.state_dict(), STATISTICS: layout.statistics_of(normalize)}
    content = layout.encode(record, {prefix + name: part[name] for prefix, part in parts.items() for name in part})
    with tempfile.TemporaryDirectory() as scratch:
        (draft := Path(scratch, "agent.safetensors")).write_bytes(content)
        try:
            AgentFile(draft, packages).load_model(draft, "cpu").env.close()
        except ValueError as error:
            cause = str(error).replace(str(draft), "the file")
            raise ValueError(f"{trained.path} can't be exported as .safetensors: {cause}") from error
    with atomic_write(path) as file:
        file.write(content)
    print(f"Saved {path} ({len(content) / 1e6:.1f} MB): the agent for {record.env} after {record.steps:,} steps")
    if packages:
        print(f"Whoever loads it must pass --gym-packages {' '.join(packages)}")


def _settings(run: RunFolder, model: Any, normalize: Any) -> dict[str, Any]:
    """The run's, with what a config may give as Python taken from the objects that it made."""
    settings = {key: value for key, value in apply_flags(run.config, run.args).items() if key not in _LEFT_OUT.split()}
    network = network_of(model, run.args["algo"])
    network["policy_kwargs"] = {key: value for key, value in network["policy_kwargs"].items() if key not in OPTIMIZER}
    settings.update(network, normalize=False)
    if run.args["algo"] == "dtqn":  # what the model made of these, whatever a later release would
        settings.update(value_range=model.value_range, action_masking=model.action_masking)
    if normalize is not None and normalize.norm_obs:
        kept = {name: getattr(normalize, name) for name in ("clip_obs", "epsilon", "norm_obs_keys")}
        settings["normalize"] = {**kept, "norm_reward": False}
    if model.replay_buffer_class is SequentialReplayBuffer:  # SB3's would ask for gigabytes
        settings["replay_buffer_class"] = SequentialReplayBuffer
    for key, value in settings.items():
        try:
            settings[key] = plain(as_named(value))
        except ValueError as error:
            raise ValueError(f"{run.path} can't be exported as .safetensors, because of its {key}. {error}") from error
    return settings
