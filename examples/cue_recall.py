"""An agent with memory: it sees a cue, waits, and is paid for repeating it. No hyperparameters are given."""

import argparse
from typing import Any

import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_dtqn import DTQN, HistoryWrapper


class CueRecall(gym.Env):
    BLANK, DELAY = 3, 5
    observation_space = gym.spaces.Discrete(4)  # three cues and the blank
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(3)), 0
        return self.cue, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict]:
        self.steps += 1
        over = self.steps > self.DELAY
        return self.BLANK, float(over and action == self.cue), over, False, {}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=5_000)
steps = parser.parse_args().steps

env = Monitor(HistoryWrapper(CueRecall(), context_length=8))
model = DTQN("HistoryPolicy", env, seed=0).learn(steps)
score, _ = evaluate_policy(model, env, n_eval_episodes=100)
print(f"Trained for {model.num_timesteps} steps. It recalls {score:.0%} of cues; guessing gets 33%.")
