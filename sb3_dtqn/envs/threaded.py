"""ale-py's threaded emulators as an SB3 ``VecEnv``."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_dtqn.checks import check_count, check_flag
from sb3_dtqn.envs.atari import (
    NOOP_MAX,
    PAPER_HEIGHT,
    SIDE,
    Protocol,
    check_discrete,
    crop_centre,
    frames_per_step,
    lost_life,
)
from sb3_dtqn.envs.joystick import STRIP, strips
from sb3_dtqn.sb3.wrappers import chosen, take_seeds


class ThreadedAtari(VecEnv):
    """Stands in for several ``AtariPreprocessing(Monitor(game))``, with the emulators on C++ threads.

    ale-py's own life-loss options restart the game or garble the last frame, so this class tracks lives itself. ale-py
    also can't step one game alone, so FIRE replaces the agent's first action after a lost life. With sticky actions,
    FIRE replaces a game's first action too, since ale-py's reset presses it for just one frame.

    :param num_threads: the most threads that the emulators run on; by default one per game, and at most one per core
    """

    def __init__(
        self,
        env_id: str,
        n_envs: int,
        protocol: Protocol,
        env_kwargs: dict[str, Any] | None = None,
        monitor_dir: str | Path | None = None,
        override_existing: bool = True,
        *,
        num_threads: int | None = None,
    ) -> None:
        check_count("n_envs", n_envs)
        check_flag("override_existing", override_existing)
        settings = {**gym.spec(env_id).kwargs, **(env_kwargs or {})}
        if "game" not in settings:
            raise ValueError(f"The 'ale' vector environment runs Atari games only, not {env_id}")
        check_discrete(settings.get("continuous", False))
        self.game_spec, self.protocol = replace(gym.spec(env_id), kwargs=dict(settings)), protocol
        settings["frameskip"] = frames_per_step(settings["frameskip"])
        if num_threads is not None:
            check_count("num_threads", num_threads)
            settings["num_threads"] = min(num_threads, n_envs)
        self.games = AtariVectorEnv(
            num_envs=n_envs,
            autoreset_mode="SameStep",
            img_height=PAPER_HEIGHT if protocol.centre_crop else SIDE,
            img_width=SIDE,
            stack_num=1,
            noop_max=NOOP_MAX,
            reward_clipping=False,
            use_fire_reset=protocol.fire_on_reset,
            **settings,
        )
        action_set = self.games.ale.get_action_set()
        self.action_names = [action.name for action in action_set]
        self.strips = strips(self.action_names, SIDE)
        self.fires = protocol.fire_on_reset and ale_py.Action.FIRE in action_set
        self.sticky = settings.get("repeat_action_probability", 0) > 0
        self.frame_skip = settings["frameskip"]
        self.render_mode, self.most_lives = None, 0
        super().__init__(
            n_envs, gym.spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8), gym.spaces.Discrete(len(action_set))
        )

        self.t_start = time.time()
        self.results_writer = None
        if monitor_dir is not None:
            header: dict[str, float | str] = {"t_start": self.t_start, "env_id": env_id}
            self.results_writer = ResultsWriter(
                str(Path(monitor_dir) / "0"), header, override_existing=override_existing
            )

    def _frames(self, observations: np.ndarray, actions: np.ndarray | None = None) -> np.ndarray:
        frames = observations[:, 0, :, :, None].copy()  # (envs, height, width, 1)
        frames = crop_centre(frames) if self.protocol.centre_crop else frames
        if self.protocol.show_action:
            frames[:, -STRIP:] = 0 if actions is None else self.strips[actions]
        return frames

    def reset(self) -> np.ndarray:
        seeds = np.array([-1 if seed is None else seed % 2**31 for seed in take_seeds(self)])
        observations, info = self.games.reset(seed=seeds)
        self.lives = info["lives"].copy()
        self.must_fire = np.full(self.num_envs, self.sticky)
        self.scores, self.steps = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        return self._frames(observations)

    def step_async(self, actions: np.ndarray) -> None:
        actions = np.array(actions, dtype=np.int64)
        if self.fires:
            actions[self.must_fire] = self.action_names.index("FIRE")
        self.actions = actions
        self.games.send(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.games.recv()
        frames, over, lives = self._frames(observations, self.actions), terminated | truncated, info["lives"].copy()
        self.most_lives = max(self.most_lives, int(self.lives.max()))
        marked = lost_life(self.lives, np.where(terminated, 0, np.where(truncated, self.lives, lives)), self.most_lives)
        life_over = (lives > 0) & (lives < self.lives) & ~over & self.protocol.terminal_on_life_loss
        self.lives, self.must_fire = lives, life_over | (over & self.sticky)
        self.scores += rewards
        self.steps += 1

        infos: list[dict[str, Any]] = [{"lives": int(left)} for left in lives]
        for i in np.flatnonzero(marked):
            infos[i]["lost_life"] = True
        for i in np.flatnonzero(life_over):
            infos[i]["terminal_observation"] = frames[i].copy()
        for i in np.flatnonzero(over):
            infos[i]["terminal_observation"] = self._frames(info["final_obs"], self.actions)[i]
            infos[i]["TimeLimit.truncated"] = bool(truncated[i] and not terminated[i])
            infos[i]["episode"] = self._finish_game(int(i))
        if self.protocol.show_action:
            frames[over | life_over, -STRIP:] = 0  # no action has led to an episode's first frame
        rewards = np.sign(rewards) if self.protocol.clip_reward else rewards
        return frames, rewards.astype(np.float32), over | life_over, infos

    def _finish_game(self, i: int) -> dict[str, float]:
        # The length is in frames, as a Monitor inside the frame-skip wrapper would report it.
        game = {
            "r": float(self.scores[i]),
            "l": int(self.steps[i]) * self.frame_skip,
            "t": round(time.time() - self.t_start, 6),
        }
        self.scores[i] = self.steps[i] = 0
        if self.results_writer is not None:
            self.results_writer.write_row(game)
        return game

    def close(self) -> None:
        if self.results_writer is not None:
            self.results_writer.close()

    def get_action_meanings(self) -> list[str]:
        return self.action_names

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name)] * len(chosen(self, indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        self.set_attr(name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor] * len(chosen(self, indices))
