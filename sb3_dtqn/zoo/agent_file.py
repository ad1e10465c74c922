"""Writing a run's agent to a ``.safetensors`` file, and playing such a file wherever a run's folder can be played."""

import importlib
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dtqn.checks import check_choice, check_count, check_limit
from sb3_dtqn.evaluation.play import EPSILON
from sb3_dtqn.files import atomic_write
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.zoo import agent_format
from sb3_dtqn.zoo.agent_format import NETWORK, STATISTICS, Record, is_agent_file, restore_statistics, shapes, under
from sb3_dtqn.zoo.build import Builder
from sb3_dtqn.zoo.checking import MAX_FRAME_STACK
from sb3_dtqn.zoo.configs import apply_flags, plain, setting_names
from sb3_dtqn.zoo.pretrained import OPTIMIZER, as_named, network_of
from sb3_dtqn.zoo.runs import RunFolder
from sb3_dtqn.zoo.spec import RunSpec
from sb3_dtqn.zoo.trust import foreign_modules

# They change nothing in how an agent plays, and most can hold code.
_LEFT_OUT = (
    "callback monitor_kwargs learning_rate n_timesteps n_envs bf16 compile "
    "replay_buffer_class replay_buffer_kwargs optimize_memory_usage"
)


class AgentFile:
    """Has those parts of ``RunFolder`` that scoring, watching and exporting use.

    :param gym_packages: modules to import, and whose classes the file may name
    """

    def __init__(self, path: str | Path, gym_packages: Collection[str] = ()) -> None:
        self.path = Path(path)
        self.record, self.tensors = record, _ = agent_format.read(path)
        for package in gym_packages:
            importlib.import_module(package)
        if record.env not in gym.registry:
            packages = " ".join(map(str, record.gym_packages))
            advice = f"If you trust that code, pass --gym-packages {packages}" if packages else "Try --gym-packages"
            raise ValueError(f"{path} plays {record.env}, which isn't a registered environment. {advice}")
        if unknown := sorted(record.settings.keys() - setting_names(record.algo)):
            raise ValueError(f"{path} has settings that this release lacks ({', '.join(unknown)}): upgrade sb3_dtqn")
        self.args = {"env": record.env, "algo": record.algo}
        self.config = record.trusted_settings(path, gym_packages)
        with self._blaming_the_file():
            check_count("frame_stack", depth := self.config.get("frame_stack", 1))
            check_limit("frame_stack", depth, MAX_FRAME_STACK, depth * 1e6)
            self.env_kwargs = dict(self.config.get("env_kwargs") or {})

    def model_path(self, best: bool = False, step: int | None = None) -> Path:
        if best or step is not None:
            raise ValueError(f"{self.path} holds one model: leave out --load-best and the checkpoint flags")
        return self.path

    def load_model(self, path: Path, device: str = "auto") -> Any:
        return self.make_model(device, buffer_size=1)

    def make_model(self, device: str, seed: int = 0, **overrides: Any) -> Any:
        """The model, with one environment."""
        env = self.make_env()
        with self._blaming_the_file():
            model = self._builder(self.env_kwargs).make_model(env, device=device, seed=seed, **overrides)
            model.q_net.load_state_dict(under(NETWORK, self.tensors))
        model.q_net_target.load_state_dict(model.q_net.state_dict())
        model.num_timesteps, model.exploration_rate = self.record.steps, EPSILON
        return model

    def make_env(self, **env_kwargs: Any) -> VecEnv:
        return self.make_envs(1, None, env_kwargs)

    def make_envs(self, n_envs: int, monitor_dir: Path | None, env_kwargs: dict[str, Any]) -> VecEnv:
        with self._blaming_the_file():
            env = self._builder({**self.env_kwargs, **env_kwargs}).make_env(n_envs, monitor_dir)
            restore_statistics(normalize := unwrap_vec_normalize(env), self.tensors)
        if normalize is not None:
            normalize.training = False
        return env

    def _builder(self, env_kwargs: dict[str, Any]) -> Builder:
        settings = {**self.config, "env_kwargs": env_kwargs, "n_timesteps": 1}
        return Builder(RunSpec(env=self.record.env, algo=self.record.algo, settings=settings, seed=0, verbose=0))

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, AssertionError, RuntimeError, MemoryError) as error:
            raise ValueError(f"The settings in {self.path} don't rebuild its agent: {error}") from error


def open_trained(path: str | Path, gym_packages: Collection[str] = ()) -> RunFolder | AgentFile:
    if is_agent_file(path):
        return AgentFile(path, gym_packages)
    if Path(path).is_file():
        raise ValueError(f"{path} is neither a run's folder nor an agent's file, whose name ends in .safetensors")
    for package in gym_packages:
        importlib.import_module(package)
    return RunFolder(path)


def write_agent(
    trained: RunFolder | AgentFile, model_path: Path, path: str | Path, gym_packages: Collection[str] = ()
) -> None:
    """Writes the file only once a draft of it has rebuilt the network, with these packages and the run's."""
    if isinstance(trained, AgentFile):
        raise ValueError(f"{trained.path} is in that format already: copy it, or export it to a file ending in .onnx")
    check_choice("To export as .safetensors, the run's algorithm", trained.args["algo"], agent_format.ALGORITHMS)
    env = trained.make_env()
    model: Any = trained.load_model(model_path, "cpu")
    normalize = unwrap_vec_normalize(env)
    env.close()
    settings = _settings(trained, model, normalize)
    packages = list(dict.fromkeys([*trained.args["gym_packages"], *gym_packages, *foreign_modules(settings)]))
    observations, n_actions = shapes(model.observation_space), int(model.action_space.n)
    record = Record(
        str(trained.args["env"]), trained.args["algo"], model.num_timesteps, settings, observations, n_actions, packages
    )
    parts = {NETWORK: model.q_net.state_dict(), STATISTICS: agent_format.statistics_of(normalize)}
    content = agent_format.encode(
        record, {prefix + name: part[name] for prefix, part in parts.items() for name in part}
    )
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
