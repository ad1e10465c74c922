"""DTQN on Breakout. Stop it at any moment, run it again, and it carries on."""

import argparse
from pathlib import Path

from stable_baselines3.common.utils import LinearSchedule

from sb3_dtqn import DTQN, ResumableCheckpointCallback, load_checkpoint, make_atari

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
steps = parser.parse_args().steps

folder = Path("logs/resumable_dtqn")
env = make_atari("BreakoutNoFrameskip-v4", n_envs=8, seed=0)
if any(folder.glob("checkpoints/*.json")):
    model = load_checkpoint(folder, DTQN, env)
else:
    model = DTQN(
        "CnnPolicy",
        env,
        learning_rate=LinearSchedule(8e-4, 0.0, 1.0),
        train_freq=1,
        n_steps=10,
        random_shift=2,
        loss="hl_gauss",
        value_range=(-10, 10),
        verbose=1,
    )

print(f"Starting at step {model.num_timesteps}")
checkpoints = ResumableCheckpointCallback(10_000, folder)
model.learn(steps - model.num_timesteps, checkpoints, log_interval=100, reset_num_timesteps=False)
print(f"Trained for {model.num_timesteps} steps")
