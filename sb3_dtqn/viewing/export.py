"""``sb3-dtqn export``: a Q-network as ONNX, from raw observations to Q-values, or a run's agent as one file."""

import json
import logging
import warnings
from collections.abc import Collection, Mapping
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import nn

from sb3_dtqn.actions import Choices
from sb3_dtqn.agents import layout
from sb3_dtqn.agents.describe import q_network
from sb3_dtqn.agents.file import AgentFile
from sb3_dtqn.agents.make import ORIGINS
from sb3_dtqn.agents.pretrained import as_named
from sb3_dtqn.agents.save import write_agent
from sb3_dtqn.agents.trust import with_named_classes
from sb3_dtqn.checks import check_choice
from sb3_dtqn.config.entry import apply_flags
from sb3_dtqn.config.values import to_json
from sb3_dtqn.files import atomic_write
from sb3_dtqn.graph_space import GraphSpace
from sb3_dtqn.learning.host import takes_cut_lists
from sb3_dtqn.nets.choices import ChoiceNetwork
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.spaces import ListSpace

OPSET = 20
_MASKS = "legal_actions"


class _QValues(nn.Module):
    def __init__(self, model: Any, keys: list[str] | None) -> None:
        super().__init__()
        self.network, self.keys, self.has_quantiles = q_network(model), keys, hasattr(model, "quantile_net")
        # A later choice's values depend on which earlier options are legal.
        is_in_turn = isinstance(self.network, ChoiceNetwork) and len(self.network.choices) > 1
        self.takes_masks = is_in_turn and bool(model.action_masking)

    def forward(self, inputs: list[th.Tensor]) -> th.Tensor:
        observations = dict(zip(self.keys, inputs, strict=False)) if self.keys else inputs[0]
        values = self.network(observations, inputs[-1]) if self.takes_masks else self.network(observations)
        return values.mean(dim=1) if self.has_quantiles else values


def export_onnx(model: Any, path: str | Path, preprocessing: Mapping[str, Any] | None = None) -> None:
    """Writes the Q-network of a ``DTQN``, DQN or QR-DQN as ONNX.

    The input is ``observations``, or one input for each key of a Dict. The output is ``q_values``, which lists the
    options of each choice in turn. An agent that makes several choices under action masks also takes the masks, as
    ``legal_actions``. A list may have any number of rows, but at least one. In the file's metadata, ``choices`` holds
    the size of each choice, and ``first_actions`` the action that each starts at.

    :param preprocessing: the settings that make the observations, for the metadata. By default they are the config's.
    """
    if not find_spec("onnxscript"):
        raise ValueError("export needs ONNX: install sb3-dtqn with its [onnx] extra")
    if not hasattr(model, "exploration_schedule"):
        raise ValueError(f"export needs a model with Q-values, such as DTQN, DQN or QR-DQN, not {type(model).__name__}")
    _check_raw(model.get_env())
    if preprocessing is None and model.get_env() in ORIGINS:
        env_id, entry, _ = ORIGINS[model.get_env()]
        preprocessing = _preprocessing(env_id, entry)
    space, choices = model.observation_space, Choices(model.action_space)
    starts = choices.starts.tolist()
    inputs: dict[str, Any] = dict(space) if isinstance(space, spaces.Dict) else {"observations": space}
    network = _QValues(model, list(inputs) if isinstance(space, spaces.Dict) else None).eval()
    inputs = {f"{name}_input" if name in ("q_values", _MASKS) else name: part for name, part in inputs.items()}
    if network.takes_masks:
        inputs[_MASKS] = spaces.Box(0, 1, (choices.n_columns,), np.bool_)
    is_free = {name: isinstance(part, ListSpace) and takes_cut_lists(model.policy) for name, part in inputs.items()}
    # The example batch has two rows, since the exporter treats a dimension of size one as a constant.
    examples = [th.from_numpy(np.zeros((2, *part.shape), part.dtype)).to(model.device) for part in inputs.values()]
    batch = th.export.Dim("batch")
    sizes = [{0: batch, 1: th.export.Dim.DYNAMIC} if is_free[name] else {0: batch} for name in inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the torchvision operators that it lacks
    logging.getLogger("onnxscript.optimizer").setLevel(logging.ERROR)  # it lists the optimisations that it skips
    with warnings.catch_warnings(), th.no_grad():
        warnings.simplefilter("ignore")  # they concern only the exporter's internals
        program = th.onnx.export(
            network,
            (examples,),
            opset_version=OPSET,
            dynamic_shapes=(sizes,),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    _tidy(program.model, list(inputs))
    metadata = {
        "choices": choices.sizes.tolist(),
        "first_action": starts[0],
        "first_actions": starts,
        "action_shape": choices.row_space.shape if choices.is_nested else model.action_space.shape,
        "preprocessing": to_json(preprocessing, lambda other: str(as_named(other))),
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    content = program.model_proto.SerializeToString()
    import_module("onnx.checker").check_model(content, full_check=True)
    with atomic_write(path) as file:
        file.write(content)
    shapes = {name: ("rows", part.shape[1]) if is_free[name] else part.shape for name, part in inputs.items()}
    described = (f"{name} {part.dtype} {('batch', *shapes[name])}".replace("'", "") for name, part in inputs.items())
    print(f"Saved {path}. It takes {', '.join(described)}, and gives q_values (batch, {choices.n_columns})")
    if getattr(model, "action_masking", False):
        print("It gives a value for illegal actions too, so mask those before you take the argmax")
    if any(type(part) is ListSpace for part in inputs.values()):
        print("A list is a table with a row for each item, which ends in a 1. Rows of zeros may follow")
    if any(isinstance(part, GraphSpace) for part in inputs.values()):
        print("A graph is a table with a row for each node and then for each edge, as docs/sharing.md describes")
    if len(choices) > 1:
        print(f"The columns are the options of each choice in turn: take an argmax within runs of {choices.sizes}")
        if any(starts):
            print(f"Then add the first option of each choice: {starts}")
    elif starts[0]:
        print(f"The first column is action {starts[0]}: play q_values.argmax(axis=1) {starts[0]:+}")


def _check_raw(env: VecEnv | None) -> None:
    normalize = None if env is None else unwrap_vec_normalize(env)
    if normalize is not None and normalize.norm_obs:
        raise ValueError(
            "This agent normalises observations outside its network, so raw ones would give wrong Q-values"
        )


def _preprocessing(env_id: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    wrappers = {name: entry.get(name) for name in ("env_wrapper", "vec_env_wrapper", "frame_stack")}
    return {"env": env_id, "env_kwargs": entry.get("env_kwargs") or {}, **with_named_classes(wrappers)}


def _tidy(exported: Any, input_names: list[str]) -> None:
    """Names the inputs and the output, renaming any inner value that clashes with them.

    It also drops the exporter's metadata, which holds local file paths.
    """
    graph = exported.graph
    taken = {*input_names, "q_values"}
    for holder in (exported, graph, *graph.all_nodes(), *graph.inputs, *graph.initializers.values()):
        holder.metadata_props.clear()
    for value in [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]:
        value.metadata_props.clear()
        if value.name in taken:
            value.name = f"{value.name}, within the network"
    for value, name in zip([*graph.inputs, *graph.outputs], [*input_names, "q_values"], strict=True):
        value.name = name


def export_run(run: RunFolder | AgentFile, model_path: Path, path: str | None) -> None:
    if path is not None and Path(path).suffix != ".onnx":
        raise ValueError(f"--out takes a file ending in .onnx or .safetensors, not {path}")
    if run.config.get("normalize"):
        with closing(run.make_env()) as env:
            _check_raw(env)
    preprocessing = _preprocessing(run.args["env"], {**run.config, "env_kwargs": run.env_kwargs})
    out = Path(path) if path else model_path.with_suffix(".onnx")
    export_onnx(run.load_model(model_path, "cpu"), out, preprocessing)


def export_agent(run: RunFolder | AgentFile, model_path: Path, path: str, gym_packages: Collection[str] = ()) -> None:
    if isinstance(run, AgentFile):
        raise ValueError(f"{run.path} is in that format already: copy it, or export it to a file ending in .onnx")
    check_choice("To export as .safetensors, the run's algorithm", run.args["algo"], layout.ALGORITHMS)
    with closing(run.make_env()) as env:
        model, packages = run.load_model(model_path, "cpu"), [*run.args["gym_packages"], *gym_packages]
        write_agent(
            model, unwrap_vec_normalize(env), str(run.args["env"]), apply_flags(run.config, run.args), packages, path
        )
