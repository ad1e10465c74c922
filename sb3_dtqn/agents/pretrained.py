"""Starts a run from a saved model. The run trains that model's network, whatever its config says."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_class_by_name

from sb3_dtqn.actions import Choices
from sb3_dtqn.agents import layout
from sb3_dtqn.agents.layout import (
    LEGALITY,
    NETWORK,
    REWARDS,
    Record,
    Tensors,
    is_agent_file,
    restore_statistics,
    shapes,
    under,
)
from sb3_dtqn.config.packaged import PACKAGED, find_config, short_name
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.evaluation.published import game_name
from sb3_dtqn.learning.dtqn import DTQN
from sb3_dtqn.migrations.models import own_value_range, recipe_for_pixels, rename_weights
from sb3_dtqn.nets.q_network import HEAD_ARGUMENTS
from sb3_dtqn.sb3.models import saved_attributes

OPTIMIZER = ("optimizer_class", "optimizer_kwargs")  # keys of policy_kwargs that don't describe the network


def network_of(model: Any, algo: str) -> dict[str, Any]:
    """Returns the ``policy`` and ``policy_kwargs`` that a config would need to build this model's network."""
    own = {key: value for key, value in model.policy_kwargs.items() if algo != "dtqn" or key not in HEAD_ARGUMENTS}
    return {"policy": model.policy_class, "policy_kwargs": own}


def _saved_settings(model: str) -> dict[str, Any]:
    try:
        return layout.read(model)[0].settings if is_agent_file(model) else saved_attributes(Path(model))
    except (OSError, KeyError, ValueError, BadZipFile):  # loading it will say what is wrong
        return {}


def with_its_bins(settings: dict[str, Any], places: dict[str, str], model: str) -> dict[str, Any]:
    """Replaces a packaged config's ``n_bins`` with the saved model's, whose head would otherwise not fit."""
    saved, packaged = _saved_settings(model), places.get("n_bins", "").startswith(str(PACKAGED))
    fits = packaged and saved.get("loss") == settings.get("loss") == "hl_gauss" and "n_bins" in saved
    return {**settings, "n_bins": saved["n_bins"]} if fits else settings


def config_for_model(config: Path, env_id: str, model: str | None) -> Path:
    """Swaps the default Atari config, which uses sprites, for a pixel config if the saved model sees pixels."""
    if (
        short_name(config) != "dtqn"
        or not model
        or env_id not in gym.registry
        or not ExperimentManager.is_atari(env_id)
    ):
        return config
    if not (saved := _saved_settings(model)):
        return config
    if (
        "AtariSprites" in str(saved.get("env_wrapper"))
        or len(saved.get("observation_space", {}).get("_shape") or ()) in (1, 2)
        or "'ram'" in str(saved.get("env_kwargs"))
    ):
        return config
    recipe = recipe_for_pixels(saved)
    print(f"{Path(model).name} sees pixels, so it trains on with {recipe}")
    return find_config(recipe)


def replay_beside(model: str | None) -> Path | None:
    """Finds the replay buffer that the zoo would load with a .zip model.

    A .safetensors file never gets one, because nothing may be unpickled for it.
    """
    if model and model.lower().endswith(".zip") and (path := Path(model).with_name("replay_buffer.pkl")).exists():
        return path
    return None


def with_its_envs(spec: RunSpec) -> RunSpec:
    """Sets the run's ``n_envs`` to that of the saved replay buffer, which has one column for each environment."""
    if not (buffer := replay_beside(spec.trained_agent)):
        return spec
    wanted, saved = spec.entry.n_envs, saved_attributes(Path(spec.trained_agent))["n_envs"]
    if wanted == saved:
        return spec
    problem = f"{buffer} was filled with n_envs={saved}"
    if "overrides" in spec.places.get("n_envs", ""):
        raise ValueError(f"{problem}, not {wanted}: leave n_envs out, or move that file away")
    warnings.warn(f"{problem}, so this run has that in place of the config's {wanted}", stacklevel=2)
    return spec.with_settings(n_envs=saved)


def with_its_network(spec: RunSpec, arguments: dict[str, Any], model: Any) -> RunSpec:
    """Puts the saved model's ``policy`` and ``policy_kwargs`` in the run's settings, so that they are recorded truly.

    It raises if the config's ``policy_kwargs`` ask for a different network.

    :param arguments: the config's arguments, as they would have been given to the algorithm
    """
    saved = network_of(model, spec.algo)["policy_kwargs"]
    wanted, name = arguments.get("policy_kwargs") or {}, Path(spec.trained_agent).name
    for key, value in wanted.items():
        own = model.policy_kwargs.get(key, getattr(model.policy, key, None))
        # A policy may have added values that it inferred to those of the config.
        if key == "features_extractor_kwargs" and own:
            value = {**own, **(value or {})}
        if as_named(value) != as_named(own):
            raise ValueError(
                f"policy_kwargs asks for {key}={value!r}, but {name} has {own!r}, and a saved network "
                "can't be changed: leave policy_kwargs out, or train without -i"
            )
    settings: dict[str, Any] = {}
    if getattr(model, "action_masking", False):  # the model keeps masking, unless the config turns it off
        settings["action_masking"] = True
    if model.policy_aliases.get(arguments["policy"], arguments["policy"]) is not model.policy_class:
        settings["policy"] = as_named(model.policy_class)
        warnings.warn(
            f"The network is the {model.policy_class.__name__} in {name}, not the config's {spec.entry.policy}",
            stacklevel=2,
        )
    if as_named({**wanted, **saved}) != as_named(wanted):
        settings["policy_kwargs"] = as_named(saved)
    return spec.with_settings(**settings)


def start_from_agent(spec: RunSpec, algorithm: Any, arguments: dict[str, Any], announce: bool) -> Any:
    """A new model with the network and weights of a ``.safetensors`` file, and the run's other settings."""
    if spec.algo not in layout.ALGORITHMS:
        raise ValueError(f"-i with a .safetensors file needs --algo dtqn or dqn, not {spec.algo}")
    record, tensors = layout.read(spec.trained_agent)
    name = Path(spec.trained_agent).name
    network = {key: value for key, value in record.settings.items() if key in ("policy", "policy_kwargs")}
    network = replace(record, settings=network).trusted_settings(spec.trained_agent, spec.gym_packages)
    optimizer = {key: value for key, value in (arguments.get("policy_kwargs") or {}).items() if key in OPTIMIZER}
    policy, own = get_class_by_name(network["policy"]), network.get("policy_kwargs") or {}
    if own.get("choices") and not own.get("picks"):  # the head is chosen anew, as the actions may differ
        own = {key: value for key, value in own.items() if key != "choices"}
    if "value_range" in arguments:
        arguments["value_range"] = own_value_range(arguments["value_range"], record.settings.get("value_range"))
    try:
        model = algorithm(**{**arguments, "policy": policy, "policy_kwargs": {**own, **optimizer}})
        outcome = _take_weights(model, spec, record, tensors)
        restore_statistics(model.get_vec_normalize_env(), tensors)
    except (ValueError, AssertionError) as error:
        raise ValueError(f"{name}, an agent for {record.env}, can't start this run on {spec.env}: {error}") from error
    if announce:
        print(f"Starting from {name}, an agent for {record.env}. {outcome}")
    return model


def _take_weights(model: Any, spec: RunSpec, record: Record, tensors: Tensors) -> str:
    """Loads the network's body, and its head if the outputs mean the same here. Returns a sentence on what was kept."""
    fresh, n_actions, seen = (
        model.q_net.state_dict(),
        Choices(model.action_space).n_columns,
        shapes(model.observation_space),
    )
    weights = under(NETWORK, tensors)
    rename_weights(weights, fresh)
    layout.check_types(weights, fresh)
    # A Dict observation may include past actions, whose shape and embedding depend on the number of actions.
    may_differ = n_actions != record.n_actions and "" not in seen
    last_layer = f"q_net.{len(model.q_net.q_net) - 1}."

    def body(tensors: Tensors) -> set[str]:
        layers = {name for name in tensors if name.startswith(("features_extractor.", "q_net."))}
        return {name for name in layers if not name.startswith(last_layer)}

    if seen.keys() != record.observations.keys() or (seen != record.observations and not may_differ):
        theirs, ours = (each.get("", each) for each in (record.observations, seen))
        raise ValueError(f"it sees observations of shape {theirs}, not {ours}. Use the same preprocessing")
    if not may_differ:
        record.check_sees(model.observation_space)
    kept = {name: weights[name] for name in fresh.keys() & weights.keys() if fresh[name].shape == weights[name].shape}
    unfit = sorted(body(fresh) - kept.keys())
    if body(fresh) != body(weights) or (unfit and not may_differ):
        raise ValueError(
            f"its weights don't fit the network here, at {(unfit or sorted(body(weights) - body(fresh)))[0]}"
        )

    if n_actions != record.n_actions and not model.policy_kwargs.get("picks"):
        reason = f"it had {record.n_actions} actions and there are now {n_actions}"
    elif not record.plays(model.action_space):
        reason = "its actions were made of other choices"
    elif game_name(spec.env) != game_name(record.env) and spec.entry.given.get("action_parts"):
        reason = "another game's actions may move the joystick in other ways"
    elif not kept.keys() == fresh.keys() == weights.keys() or _span(record.settings) != _span(vars(model)):
        reason = "this run's settings ask for another kind of output"
    else:
        reason = ""
    model.q_net.load_state_dict({name: kept[name] for name in body(kept)} if reason else kept, strict=False)
    model.q_net_target.load_state_dict(model.q_net.state_dict())
    if isinstance(model, DTQN):
        model.progress.end_annealing()
    if not reason:
        if isinstance(model, DTQN) and game_name(spec.env) == game_name(record.env):
            take_experience(model, tensors)
            _play_on(model, spec, record)
        return "All of its weights are kept."
    others = f" These are new too: {', '.join(unfit)}." if unfit else ""
    return f"Its body is kept under a new head, since {reason}.{others}"


def take_experience(model: DTQN, tensors: Tensors) -> None:
    """Restores an agent's legality network and reward scale, and marks the wait for rewards as over."""
    model.learner.load_legality(under(LEGALITY, tensors))
    model.scale.load_tensors(under(REWARDS, tensors))
    model.progress.rewards_seen = model.settings.warm_up_rewards


def _play_on(model: DTQN, spec: RunSpec, record: Record) -> None:
    """Lets an agent continue in its own game as it left off: with its habits, and without a phase of random play."""
    if model.actor.habits:
        model.actor.habits.inherited = model.q_net.get_buffer("habit").numpy(force=True).copy()
    if "exploration_initial_eps" not in spec.entry.given:
        model.progress.earlier_steps = max(record.steps, int(model.learning_starts))


def _span(settings: Any) -> Any:
    """Returns ``value_range`` in comparable form. Heads of one size mean different values if their ranges differ."""
    return as_named(settings.get("value_range"))


def as_named(value: Any) -> Any:
    """Converts a value to the form that a config file uses: classes become dotted names, and tuples become lists."""
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, dict):
        return {as_named(key): as_named(item) for key, item in value.items()}
    return [as_named(item) for item in value] if isinstance(value, list | tuple) else value
