"""Lets a custom replay buffer find its model, since SB3 passes it neither ``n_steps`` nor ``gamma``."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_dtqn.sb3.rollouts import WholeSteps, is_reshaped, lend_class

# SB3 gives this warning for every custom buffer. It is wrong for ours, which reads n_steps from the model.
warnings.filterwarnings("ignore", message=r"`n_steps=\d+` is ignored .*`SequentialReplayBuffer`")

_declared: ContextVar[OffPolicyAlgorithm | None] = ContextVar("owner", default=None)


@contextmanager
def owning_buffers(model: OffPolicyAlgorithm) -> Iterator[None]:
    """Declares ``model`` the owner of any buffer that is created or unpickled inside this context."""
    token = _declared.set(model)
    try:
        yield
    finally:
        _declared.reset(token)


def find_owner(method: str) -> OffPolicyAlgorithm | None:
    """The model that owns a buffer. Stock SB3 models don't declare themselves, so we look for ``method`` on the stack.

    Without this, ``DQN(n_steps=5)`` would learn from 1-step returns, and the buffer wouldn't use the model's ``gamma``.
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
    """Finds the model that is building a ``SequentialReplayBuffer``, and adjusts it to fill that buffer correctly."""
    if model := find_owner("_setup_model"):
        model.optimize_memory_usage = False  # otherwise a second `learn` would write to the buffer's `dones`
        is_stock = _declared.get() is None
        if is_stock and is_reshaped(model.get_vec_normalize_env(), model.observation_space):
            lend_class(model, WholeSteps)
    return model
