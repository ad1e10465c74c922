from sb3_dtqn import DTQN


def as_released(model):
    """Sets up the case in which today's update is that of earlier releases, so that their figures can be compared."""
    if isinstance(model, DTQN):
        sample = model.replay_buffer.sample_trajectories
        model.replay_buffer.sample_trajectories = lambda *args: sample(*args[:5], tolerance=None)  # they cut no return
        if model.prioritized_replay:
            model.priority_beta = 1.0  # and took up its schedule where `learn` had left it
