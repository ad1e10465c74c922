"""The extractors under QR-DQN and PPO, with a few settings overridden."""

import argparse

from sb3_contrib import QRDQN
from stable_baselines3 import PPO

from sb3_dtqn import ConvDTQNExtractor, SequentialReplayBuffer, make_atari

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10_000)
steps = parser.parse_args().steps

game = "ALE/Breakout-v5"
network = dict(
    features_extractor_class=ConvDTQNExtractor,
    features_extractor_kwargs=dict(depth=2, gate="gru", readout="attention"),
    net_arch=[],
)

qrdqn = QRDQN("CnnPolicy", make_atari(game), policy_kwargs={**network}, replay_buffer_class=SequentialReplayBuffer)
# ortho_init would replace the extractor's own initial weights.
ppo = PPO("CnnPolicy", make_atari(game), n_steps=128, n_epochs=2, policy_kwargs={**network, "ortho_init": False})

for model in (qrdqn, ppo):
    model.learn(steps)
    print(f"{type(model).__name__}: Trained for {model.num_timesteps} steps")
