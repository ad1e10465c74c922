"""Every setting of ``DTQN``. The constructor, the configs and the manual's tables all come from here."""

import warnings
from collections.abc import Callable, Sequence
from math import ceil, inf
from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf
from stable_baselines3.common.type_aliases import TrainFreq

from sb3_dtqn.learning.objectives import Objective
from sb3_dtqn.nets.limits import MAX_BINS
from sb3_dtqn.typed import Count, Flag, Fraction, Natural, Number, Settings, Size, Whole, at_most

Schedule = Annotated[Callable[[float], float], "a function of the share of the run that is left"]
Rate = Annotated[float, Field(ge=0, le=1e6), "a number from 0 to 1,000,000"]
Frequency = Annotated[Sequence[Count | Literal["step", "episode"]], "a pair such as (1, 'episode')"]
BatchSize = Annotated[Count, at_most(1_000_000, 1_000)] | Literal["auto"]
# Each of these settings has an effect only if the setting that it maps to has the given value.
_NEEDS = dict(
    n_bins=("loss", "hl_gauss"),
    action_parts=("dueling", True),
    priority_alpha=("prioritized_replay", True),
    priority_beta=("prioritized_replay", True),
)


class DQNSettings(Settings):
    """SB3 DQN's arguments, in its order, with ``DTQN``'s defaults. Stock algorithms' configs get the same checks."""

    learning_rate: Rate | Schedule = 2.5e-4
    """The optimizer's step size."""
    buffer_size: Annotated[int | float, Field(ge=1, le=1e18), "a number of at least 1"] = 1_000_000
    """How many steps replay keeps, over all environments."""
    learning_starts: Size = 2_000
    """The steps of the warm-up, which are random and come before any update."""
    batch_size: Annotated[Count, at_most(1_000_000, 1_000)] = 32
    """How many stored steps an update learns from."""
    tau: Fraction = 1.0
    """How far the target network moves towards the online one at each refresh."""
    gamma: Fraction = 0.99
    """The discount. The agent looks about `1 / (1 - gamma)` steps ahead."""
    train_freq: Count | Frequency | Annotated[InstanceOf[TrainFreq], "SB3's TrainFreq"] = 4
    """The steps of the whole vector environment between updates."""
    gradient_steps: Annotated[Whole, Field(ge=-1), "a whole number of at least -1"] = 1
    """How many updates are made each time. -1 makes one for each new step."""
    replay_buffer_class: Any = None
    replay_buffer_kwargs: Any = None
    optimize_memory_usage: Flag = False
    n_steps: Annotated[Count, at_most(1_000_000, 1_000)] = 5
    """How many rewards a target sums before it adds the target network's value."""
    target_update_interval: Size = 1_000
    """The steps between refreshes of the target network."""
    exploration_fraction: Size = 0.1
    """The share of the run over which epsilon falls."""
    exploration_initial_eps: Fraction = 1.0
    """Epsilon at the start."""
    exploration_final_eps: Fraction = 0.01
    """Epsilon at the end."""
    max_grad_norm: Annotated[float, Field(gt=0), "a number above 0"] | None = 10
    """The gradient is clipped to this size."""
    stats_window_size: Natural | None = 100
    tensorboard_log: Any = None
    policy_kwargs: Any = None
    verbose: Any = 0
    seed: Any = None
    device: Any = "auto"


class DTQNSettings(DQNSettings, title="DTQN"):
    batch_size: BatchSize = 32  # type: ignore[assignment]
    """How many stored steps an update learns from. `"auto"` is 32 where the tokens are items or nodes, and else 128."""
    double_q: Flag = False
    """The online network chooses the action that the target network values."""
    dueling: Flag = True
    """The network ends in a value of the state, and an advantage for each action."""
    prioritized_replay: Flag = False
    """Steps with a large error are drawn more often."""
    priority_alpha: Fraction = 0.5
    """A step's priority is its error to this power."""
    priority_beta: Fraction = 0.4
    """The exponent of the weights that correct for priorities. It rises from this to 1."""
    random_shift: Natural = 0
    """Each training image is moved by up to this many pixels."""
    terminal_value: Number = 0.0
    """The value that targets give to the end of an episode."""
    lost_life_value: Number | None = None
    """The value that targets use in place of `terminal_value` where the step's info has `lost_life`."""
    loss: Literal["huber", "mse", "auto", "hl_gauss"] | Annotated[InstanceOf[Objective], "an Objective"] = "huber"
    """`"huber"`, `"mse"`, `"auto"` to switch between those, `"hl_gauss"` for histograms, or an `Objective`."""
    value_range: Annotated[Any, "two numbers or 'auto'"] = None
    """The lowest and highest value of a histogram. `"auto"` suits rewards of any size."""
    n_bins: Annotated[Count, at_most(MAX_BINS, 4_000)] | None = 51
    """The histogram's number of bins."""
    action_parts: Annotated[Any, "'joystick', or a row of 0 and 1 for each action"] = None
    """Advantages are learned for the parts of an action."""
    habit_noise: Annotated[float, Field(ge=0, le=100), "a number between 0 and 100"] = 0.0
    """Above 0, the agent also learns from whole episodes which actions to lean towards."""
    gap_weight: Annotated[float, Field(ge=0, le=0.99), "a number between 0 and 0.99"] = 0.0
    """Each target is lowered by this share of how far its action trails the best one."""
    online_gap: Flag = False
    """That gap comes from the online network, which saves a pass through the target network."""
    averaged_target: Flag = False
    """The target network is a running mean of the online one, about half of `target_update_interval` behind. It also
    chooses the actions of training."""
    annealing_cycles: Natural = 0
    """How many cycles a new agent's run has. In each, returns shorten to `n_steps` and the discount rises to `gamma`.
    Between cycles, the network is partly reset. With any cycles, weight decay also fades after 500,000 steps."""
    warm_up_rewards: Natural = 0
    """The warm-up goes on until it has seen this many rewards that aren't zero, but for at most half of the run."""
    longest_hold: Annotated[Count, at_most(1_000_000, 8)] = 1
    """The most steps for which one random action is held. Most holds are short. Epsilon is still the share of all steps
    that are random."""
    action_masking: Flag | None = None
    """The agent keeps to legal actions. By default it does so if the environment has masks."""
    bf16: Flag | Literal["auto"] = False
    """The networks compute in bfloat16 while training. `"auto"` does so where that is faster."""
    compile: Flag = False
    """The update's passes through the networks run under `torch.compile`."""

    def warn_if_idle(self) -> None:
        for name, (other, needed) in _NEEDS.items():
            if getattr(self, name) != DTQNSettings.model_fields[name].default and getattr(self, other) != needed:
                warnings.warn(f"{name}={getattr(self, name)} has no effect without {other}={needed!r}", stacklevel=3)


def warn_of_short_run(model: Any, steps: int) -> None:
    """Warns if a new run of this length would make no update, or would finish exploring within the warm-up."""
    rollout = model.n_envs * model.train_freq.frequency if model.train_freq.unit.value == "step" else 1
    decays = model.exploration_initial_eps > model.exploration_final_eps
    if model.gradient_steps == 0:
        warnings.warn("No update will run, since gradient_steps is 0", stacklevel=3)
    elif steps < inf and ceil(steps / rollout) * rollout <= model.learning_starts:
        warnings.warn(
            f"No update will run: all {steps:,} steps fall within learning_starts={model.learning_starts:,}. "
            "Train for longer, or lower learning_starts",
            stacklevel=3,
        )
    elif decays and model.exploration_fraction * steps < model.learning_starts:
        warnings.warn(
            f"Exploration is spent before the first update: exploration_fraction={model.exploration_fraction:g} of "
            f"{steps:,} steps ends within learning_starts={model.learning_starts:,}. Raise the one or lower the other",
            stacklevel=3,
        )
