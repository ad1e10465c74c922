"""Records stock DQN's loss on Centipede under the default loss switch, as the means of every 100 updates.

It has the paper's raw rewards and target interval, the hardest case for the rule, and a tiny ViT to be quick.
"""

import argparse
import json
from statistics import fmean

from machine import RESULTS
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn import DTQNCallback, DTQNExtractor, SequentialReplayBuffer, make_atari

CHUNK = 100


class Trace(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.losses: list[float] = []

    def _on_step(self) -> bool:
        if (loss := self.logger.name_to_value.pop("train/loss", None)) is not None:
            self.losses.append(loss)
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=30_000)
    tiny = dict(width=16, patch_size=21, dense=[64])
    model = DQN(
        "CnnPolicy",
        make_atari("CentipedeNoFrameskip-v4", seed=0, preprocessing="paper"),
        policy_kwargs=dict(features_extractor_class=DTQNExtractor, features_extractor_kwargs=tiny, net_arch=[]),
        replay_buffer_class=SequentialReplayBuffer,
        train_freq=1,
        target_update_interval=125,  # updates, as 500 steps are in the paper
        seed=0,
    )
    trace = Trace()
    model.learn(model.learning_starts + parser.parse_args().updates + 1, [DTQNCallback(), trace], log_interval=10**9)
    means = [float(f"{fmean(trace.losses[i : i + CHUNK]):.4g}") for i in range(0, len(trace.losses), CHUNK)]
    result = {
        "run": "python benchmarks/loss_trace.py",
        "switches": vars(model)["loss_switches"],
        "means": means,
    }
    (RESULTS / "loss_trace_raw.json").write_text(json.dumps(result) + "\n")
    print(json.dumps(result["switches"], indent=1))


if __name__ == "__main__":
    main()
