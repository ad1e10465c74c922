"""The paper's system on SB3's own DQN: a vision transformer, the loss switch, and epsilon by the game."""

import argparse

from stable_baselines3 import DQN

from sb3_dtqn import DTQNCallback, DTQNExtractor, EpisodeEvalCallback, SequentialReplayBuffer, make_atari

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
steps = parser.parse_args().steps

model = DQN(
    "CnnPolicy",
    make_atari("CentipedeNoFrameskip-v4", seed=0),
    policy_kwargs=dict(features_extractor_class=DTQNExtractor, net_arch=[]),
    replay_buffer_class=SequentialReplayBuffer,
    verbose=1,
)
evaluation = EpisodeEvalCallback(eval_freq=20, best_model_save_path="logs/stock_dqn")
model.learn(steps, callback=[DTQNCallback(decay_episodes=50), evaluation])
model.save("logs/stock_dqn/final_model")
print(f"Trained for {model.num_timesteps} steps and {model.game_count.games} games")  # type: ignore[attr-defined]
