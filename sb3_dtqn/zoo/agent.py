"""A config's agent, for Python programs."""

from typing import Any

from sb3_dtqn.compat.callbacks import attach_callbacks

_OPTIONS = ("algo", "device", "verbose", "vec_env", "tensorboard_log")


def make_agent(env_id: str, config: str = "dtqn", seed: int | None = None, **overrides: Any) -> Any:
    """The environment and model that ``sb3-dtqn train`` would make, ready to ``learn``. It writes no files.

    With the same seed and number of steps, it learns the same weights. The config's callbacks run in each ``learn``.

    :param env_id: a registered Gymnasium id
    :param config: a packaged config, such as ``"dqn/vit"``, or the path of a file
    :param overrides: settings that replace the config's, such as ``gamma=0.9`` or ``n_envs=4``; also ``algo``,
        ``device``, ``verbose``, ``vec_env`` and ``tensorboard_log``, which mean what the command's flags mean
    """
    from sb3_dtqn.zoo.build import Builder  # importing the zoo takes a second, which other users needn't wait for
    from sb3_dtqn.zoo.checking import make_spec

    options = {"verbose": 0, **{name: overrides.pop(name) for name in _OPTIONS if name in overrides}}
    builder = Builder(make_spec(env_id, config, hyperparams=overrides, seed=-1 if seed is None else seed, **options))
    builder.give_evaluation_env(builder.callbacks)
    model = builder.make_model(builder.make_env())
    attach_callbacks(model, builder.callbacks)
    return model
