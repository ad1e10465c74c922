"""SB3 tells a custom replay buffer nothing about its model: neither ``n_steps`` nor ``gamma``."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dtqn.sb3.rollouts import WholeSteps, is_reshaped, lend_class

# SB3 says this of every custom buffer. It is false of ours, which finds the setting by itself.
warnings.filterwarnings("ignore", message=r"`n_steps=\d+` is ignored .*`SequentialReplayBuffer`")

_declared: ContextVar[OffPolicyAlgorithm | None] = ContextVar("owner", default=None)


@contextmanager
def owning_buffers(model: OffPolicyAlgorithm) -> Iterator[None]:
    """Declares the owner of the buffers that are made or unpickled within."""
    token = _declared.set(model)
    try:
        yield
    finally:
        _declared.reset(token)


def find_owner(method: str) -> OffPolicyAlgorithm | None:
    """The model that a buffer is for. A stock one declares nothing, so its ``method`` is sought on the stack.

    Without this, ``DQN(n_steps=5)`` would learn from 1-step returns, and with another ``gamma`` inside them.
    """
    if declared := _declared.get():
        return declared
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(model := frame.f_locals.get("self"), OffPolicyAlgorithm):
            return model
        frame = frame.f_back
    return None


def adopt_owner() -> OffPolicyAlgorithm | None:
    """The model that is building a ``SequentialReplayBuffer``, made fit to fill it."""
    if model := find_owner("_setup_model"):
        model.optimize_memory_usage = False  # or a second `learn` would write to the buffer's `dones`
        is_stock = _declared.get() is None
        if is_stock and is_reshaped(model.get_vec_normalize_env(), model.observation_space):
            lend_class(model, WholeSteps)
    return model
