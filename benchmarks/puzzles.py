"""Three of Jumanji's environments (Bonnet et al., arXiv 2306.09884), with one array to see and one number to act."""

from functools import cache
from typing import Any

import gymnasium as gym
import jax
import jumanji
import numpy as np
from jumanji.environments.logic.minesweeper.generator import UniformSamplingGenerator
from structures import shortest_tour

CITIES, SIDE, MINES = 20, 6, 4


def _nearest(places: np.ndarray, here: Any, allowed: np.ndarray) -> Any:
    return np.where(allowed, np.linalg.norm(places - places[here], axis=1), np.inf).argmin()


class Puzzle(gym.Env):
    """Jumanji's own wrapper compiles anew for each copy, and takes longer over a step than the agents do."""

    @staticmethod
    def make() -> Any:
        raise NotImplementedError

    @staticmethod
    def view(observation: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def move(action: Any) -> Any:
        return action

    @classmethod
    @cache
    def compiled(cls) -> tuple[Any, Any]:
        env = cls.make()

        def shown(state: Any, step: Any) -> Any:
            return state, (cls.view(step.observation), step.observation.action_mask.ravel(), step.reward, step.last())

        return (
            jax.jit(lambda seed: shown(*env.reset(jax.random.PRNGKey(seed)))),
            jax.jit(lambda state, action: shown(*env.step(state, cls.move(action)))),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, (seen, self.mask, *_) = self.compiled()[0](int(self.np_random.integers(2**31)))
        self.seen = np.asarray(seen)
        return self.seen, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.state, shown = self.compiled()[1](self.state, int(action))
        self.seen, self.mask, reward, over = map(np.asarray, shown)
        return self.seen, float(reward), bool(over), False, {}

    def action_masks(self) -> np.ndarray:
        return np.asarray(self.mask)


class Salesman(Puzzle):
    """A city's row has its place, and whether it is the tour's latest city, its first, and still to be visited."""

    observation_space, action_space = gym.spaces.Box(0, 1, (CITIES, 5)), gym.spaces.Discrete(CITIES)

    @staticmethod
    def make() -> Any:
        return jumanji.make("TSP-v1")

    @staticmethod
    def view(observation: Any) -> Any:
        marked = (np.arange(CITIES) == city for city in (observation.position, observation.trajectory[0]))
        return jax.numpy.column_stack([observation.coordinates, *marked, observation.action_mask])

    def rule(self) -> Any:
        """The nearest city."""
        return _nearest(self.seen[:, :2], self.seen[:, 2].argmax(), self.action_masks())

    def optimum(self) -> float:
        return -shortest_tour(self.seen[:, :2])


class Deliveries(Puzzle):
    """Vehicle routing. A row has a place and a demand, whether it is the van's place, the depot and still to be
    visited, and the room that the van has left."""

    observation_space, action_space = gym.spaces.Box(0, 1, (CITIES + 1, 7)), gym.spaces.Discrete(CITIES + 1)

    @staticmethod
    def make() -> Any:
        return jumanji.make("CVRP-v1")

    @staticmethod
    def view(observation: Any) -> Any:
        marked = (np.arange(CITIES + 1) == stop for stop in (observation.position, 0))
        room = observation.capacity * np.ones(CITIES + 1)
        return jax.numpy.column_stack(
            [observation.coordinates, observation.demands, *marked, observation.unvisited_nodes, room]
        )

    def rule(self) -> Any:
        """The nearest customer whose load fits, or else the depot."""
        return _nearest(self.seen[:, :2], self.seen[:, 3].argmax(), self.action_masks() & (np.arange(CITIES + 1) > 0))


class Minesweeper(Puzzle):
    """A cell holds the number of mines around it, or -1 until it is opened. Each safe cell pays 1."""

    observation_space, action_space = gym.spaces.Box(-1, 8, (SIDE, SIDE), np.int32), gym.spaces.Discrete(SIDE**2)

    @staticmethod
    def make() -> Any:
        return jumanji.make("Minesweeper-v0", generator=UniformSamplingGenerator(SIDE, SIDE, MINES))

    @staticmethod
    def view(observation: Any) -> Any:
        return observation.board

    @staticmethod
    def move(action: Any) -> Any:
        return jax.numpy.array(divmod(action, SIDE))


gym.register("Salesman-v0", "puzzles:Salesman")
gym.register("Deliveries-v0", "puzzles:Deliveries")
gym.register("Minesweeper-v0", "puzzles:Minesweeper")
