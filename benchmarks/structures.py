"""Problems with structure, each with its rule of thumb and, where OR-Tools can find it, its optimum.

A rule and an optimum look at the environment's own attributes. Higher is better in all of them.
"""

from functools import cache
from itertools import combinations, pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
Step = tuple[Any, float, bool, bool, dict]


def _list_of(low: Any, high: Any, columns: int) -> spaces.Sequence:
    return spaces.Sequence(spaces.Box(low, high, (columns,)), stack=True)


def _solver() -> tuple[Any, Any]:
    from ortools.sat.python import cp_model

    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    return cp_model.CpModel(), solver


def _solve(model: Any, solver: Any) -> float:
    if solver.status_name(solver.solve(model)) != "OPTIMAL":
        raise RuntimeError("OR-Tools didn't prove an optimum")
    return solver.objective_value


class Scheduling(gym.Env):
    """Each step gives a job to a machine, and costs that job's lateness."""

    observation_space = spaces.Dict(jobs=_list_of(0, 20, 2), machines=_list_of(0, 500, 2))

    def __init__(self, jobs: int = 12, machines: int = 3) -> None:
        self.sizes, self.action_space = (jobs, machines), spaces.MultiDiscrete([jobs, machines])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.jobs = self.np_random.uniform([1, 2], [10, 17.6], (self.sizes[0], 2))  # the work, and when it is due
        self.machines = self.np_random.uniform([0.5, 0], [1.5, 0], (self.sizes[1], 2))  # the speed, and when it is free
        return self.observe(), {}

    def observe(self) -> dict[str, np.ndarray]:
        return {"jobs": self.jobs.astype(np.float32), "machines": self.machines.astype(np.float32)}

    def action_masks(self) -> np.ndarray:
        return np.r_[np.arange(self.sizes[0]) < len(self.jobs), np.ones(self.sizes[1], bool)]

    def step(self, action: np.ndarray) -> Step:
        (work, due), machine = self.jobs[action[0]], self.machines[action[1]]
        machine[1] += work / machine[0]
        self.jobs = np.delete(self.jobs, action[0], axis=0)
        return self.observe(), -max(machine[1] - due, 0), len(self.jobs) == 0, False, {}

    def rule(self) -> np.ndarray:
        """The job whose due time or earliest finish, whichever is later, comes first, where it finishes soonest."""
        finishes = self.machines[:, 1] + self.jobs[:, :1] / self.machines[:, 0]  # (jobs, machines)
        job = np.maximum(self.jobs[:, 1], finishes.min(axis=1)).argmin()
        return np.array([job, finishes[job].argmin()])

    def optimum(self) -> float:
        """By dynamic programming over the sets of jobs, which is quicker here than a solver."""
        sets = np.arange(2 ** len(self.jobs))
        members = (sets[:, None] >> np.arange(len(self.jobs))) & 1
        best = np.where(sets == 0, 0, np.inf)  # the least lateness of each set on the machines so far
        for speed in self.machines[:, 0]:
            lateness = np.maximum((members @ self.jobs[:, 0])[:, None] / speed - self.jobs[:, 1], 0)  # of a last job
            alone = np.zeros(len(sets))
            for chosen in sets[1:]:
                last = np.flatnonzero(members[chosen])
                alone[chosen] = (alone[chosen ^ (1 << last)] + lateness[chosen, last]).min()
            subsets = (sets[sets & chosen == sets] for chosen in sets)
            best = np.array([(alone[each] + best[each[-1] ^ each]).min() for each in subsets])
        return -best[-1]


class Units(gym.Env):
    """Each unit stays or moves on a 7x7 map, for 25 steps. A coin pays 1, and comes back elsewhere."""

    observation_space: spaces.Space = spaces.Dict(units=_list_of(0, 6, 2), coins=_list_of(0, 6, 2))

    def __init__(self, units: int = 4, coins: int = 6) -> None:
        self.sizes, self.action_space = (units, coins), spaces.MultiDiscrete([len(MOVES)] * units)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.units, self.coins = (self.np_random.integers(7, size=(count, 2)) for count in self.sizes)
        self.steps = 0
        return self.observe(), {}

    def observe(self) -> Any:
        return {"units": self.units.astype(np.float32), "coins": self.coins.astype(np.float32)}

    def step(self, action: Any) -> Step:
        self.units, self.steps = (self.units + MOVES[action]).clip(0, 6), self.steps + 1
        taken = (self.coins[:, None] == self.units).all(axis=-1).any(axis=1)
        self.coins[taken] = self.np_random.integers(7, size=(taken.sum(), 2))
        return self.observe(), float(taken.sum()), False, self.steps == 25, {}

    def rule(self) -> Any:
        """Each unit walks to its nearest coin."""
        reached = self.units[:, None] + MOVES
        return np.abs(reached[:, :, None] - self.coins).sum(axis=-1).min(axis=-1).argmin(axis=1)


class OneUnit(Units):
    """It sees only the coins, relative to itself. Its five moves pick none of them."""

    observation_space = _list_of(-6, 6, 2)

    def __init__(self) -> None:
        super().__init__(1)
        self.action_space = spaces.Discrete(len(MOVES))

    def observe(self) -> Any:
        return (self.coins - self.units).astype(np.float32)

    def rule(self) -> Any:
        return super().rule()[0]


class IndependentSet(gym.Env):
    """Each pair of nodes is linked with a chance of 0.2. Picking one pays 1, and removes it and its neighbours."""

    observation_space: spaces.Space = spaces.Graph(spaces.Discrete(1), None)

    def __init__(self, nodes: int = 20) -> None:
        self.nodes, self.action_space = nodes, spaces.Discrete(nodes)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        upper = np.triu(self.np_random.random((self.nodes, self.nodes)) < 0.2, 1)
        self.linked = upper | upper.T
        return self.observe(), {}

    def observe(self) -> Any:
        return spaces.GraphInstance(np.zeros(len(self.linked), int), None, np.argwhere(self.linked))

    def action_masks(self) -> np.ndarray:
        return np.arange(self.nodes) < len(self.linked)

    def step(self, action: int) -> Step:
        kept = ~self.linked[action] & (np.arange(len(self.linked)) != action)
        self.linked = self.linked[kept][:, kept]
        return self.observe(), 1.0, not kept.any(), False, {}

    def rule(self) -> Any:
        """The node with the fewest neighbours."""
        return self.linked.sum(axis=1).argmin()

    def optimum(self) -> float:
        model, solver = _solver()
        chosen = [model.new_bool_var("") for _ in self.linked]
        for one, other in np.argwhere(np.triu(self.linked)):
            model.add_at_most_one(chosen[one], chosen[other])
        model.maximize(sum(chosen))
        return _solve(model, solver)


class JobShop(gym.Env):
    """Each job visits every machine in its own order, for 1 to 99 units of time. The return is minus the makespan.

    An action starts the next operation of a job. As under the usual dispatch rules, only those that can start soonest
    are legal. A node is a job, and an edge joins two that need the same machine next.
    """

    observation_space = spaces.Graph(spaces.Box(0, 10_000, (8,)), None)
    RULES = ("flow due date over work left", "most work left", "most operations left", "shortest next", "first come")

    def __init__(self, size: int = 6) -> None:
        self.size, self.action_space = size, spaces.Discrete(size)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        """``options`` may hold an instance: its ``times`` and its ``routes``, each (jobs, operations)."""
        super().reset(seed=seed)
        shape = self.size, self.size
        drawn = dict(times=self.np_random.integers(1, 100, shape), routes=self.np_random.random(shape).argsort(axis=1))
        self.times, self.routes = ((options or drawn)[name] for name in drawn)
        self.done, self.job_free, self.machine_free = np.zeros((3, self.size), int)
        self.job_work = self.times.sum(axis=1)
        self.machine_work = np.bincount(self.routes.ravel(), self.times.ravel())
        self.charged = 0.0
        return self.observe(), {}

    def observe(self) -> Any:
        jobs, self.unfinished = np.arange(self.size), self.done < self.size
        now, later = np.minimum(self.done, self.size - 1), np.minimum(self.done + 1, self.size - 1)
        machines, following = self.routes[jobs, now], self.routes[jobs, later]
        self.next_times = self.times[jobs, now]
        self.starts = np.maximum(self.job_free, self.machine_free[machines])
        self.soonest = self.starts[self.unfinished].min(initial=self.starts.max())
        goes_on = self.done < self.size - 1
        nodes = [
            self.next_times,
            self.starts - self.soonest,
            self.job_work,
            self.size - self.done,
            self.machine_work[machines],
            goes_on * self.times[jobs, later],
            goes_on * self.machine_work[following],
            goes_on * np.maximum(self.machine_free[following] - self.soonest, 0),
        ]
        rivals = np.triu((machines[:, None] == machines) & self.unfinished & self.unfinished[:, None], 1)
        return spaces.GraphInstance((nodes * self.unfinished).T.astype(np.float32), None, np.argwhere(rivals))

    def action_masks(self) -> np.ndarray:
        return self.unfinished & (self.starts == self.soonest)

    def step(self, action: int) -> Step:
        machine, time = self.routes[action, self.done[action]], self.next_times[action]
        self.job_free[action] = self.machine_free[machine] = self.starts[action] + time
        self.job_work[action] -= time
        self.machine_work[machine] -= time
        self.done[action] += 1
        observation, over = self.observe(), not self.unfinished.any()
        # Each step costs the time that passes until the next decision.
        clock = float(self.job_free.max() if over else self.soonest)
        reward, self.charged = self.charged - clock, clock
        return observation, reward, over, False, {}

    def rule(self, name: str = RULES[0]) -> Any:
        flow_due = self.times.sum(axis=1) - self.job_work + self.next_times
        keys = flow_due / np.maximum(self.job_work, 1), -self.job_work, self.done, self.next_times, self.job_free
        return np.where(self.action_masks(), keys[self.RULES.index(name)], np.inf).argmin()

    def optimum(self) -> float:
        (model, solver), horizon = _solver(), int(self.times.sum())
        makespan, on_machine = model.new_int_var(0, horizon, ""), [[] for _ in self.routes]  # type: ignore[var-annotated]
        for times, route in zip(self.times.tolist(), self.routes.tolist(), strict=True):
            starts = [model.new_int_var(0, horizon, "") for _ in times]
            for (start, following), time, machine in zip(pairwise([*starts, makespan]), times, route, strict=True):
                model.add(start + time <= following)
                on_machine[machine].append(model.new_fixed_size_interval_var(start, time, ""))
        for operations in on_machine:
            model.add_no_overlap(operations)
        model.minimize(makespan)
        return -_solve(model, solver)


class WeightedCut(gym.Env):
    """Each pair of 20 nodes is linked with a chance of 0.3, and a weight from 0 to 1. All start on one side.

    Each of ten steps moves a node to the other side, and pays what that adds to the weight between the sides.
    """

    observation_space = spaces.Graph(spaces.Discrete(2), spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(20)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        upper = np.triu(self.np_random.random((20, 20)) * (self.np_random.random((20, 20)) < 0.3), 1)
        self.weights, self.ends, self.moved = upper + upper.T, np.argwhere(upper), np.zeros(20, int)
        return self.observe(), {}

    def observe(self) -> Any:
        return spaces.GraphInstance(
            self.moved.copy(), self.weights[tuple(self.ends.T)][:, None].astype(np.float32), self.ends
        )

    def action_masks(self) -> np.ndarray:
        return self.moved == 0

    def gains(self) -> np.ndarray:
        return self.weights @ (1 - 2 * self.moved)

    def step(self, action: int) -> Step:
        reward, self.moved[action] = float(self.gains()[action]), 1
        return self.observe(), reward, self.moved.sum() == 10, False, {}

    def rule(self) -> Any:
        """The node that adds most at once."""
        return np.where(self.action_masks(), self.gains(), -np.inf).argmax()

    def optimum(self) -> float:
        """By trying every half of the nodes."""
        halves = _halves()
        return float(((halves @ self.weights) * (1 - halves)).sum(axis=1).max())


@cache
def _halves() -> np.ndarray:
    sides = (np.arange(2**19)[:, None] >> np.arange(20)) & 1
    return sides[sides.sum(axis=1) == 10].astype(float)


class DominatingSet(gym.Env):
    """A graph like ``IndependentSet``'s, as a plain matrix. A pick costs 1, and covers a node and its neighbours."""

    observation_space = spaces.Dict(links=spaces.MultiBinary((20, 20)), covered=spaces.MultiBinary(20))
    action_space = spaces.Discrete(20)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        upper = np.triu(self.np_random.random((20, 20)) < 0.2, 1)
        self.reach, self.covered = upper | upper.T | np.eye(20, dtype=bool), np.zeros(20, bool)
        return self.observe(), {}

    def observe(self) -> Any:
        return {
            "links": (self.reach & ~np.eye(20, dtype=bool)).astype(np.int8),
            "covered": self.covered.astype(np.int8),
        }

    def action_masks(self) -> np.ndarray:
        return self.reach @ ~self.covered

    def step(self, action: int) -> Step:
        self.covered |= self.reach[action]
        return self.observe(), -1.0, bool(self.covered.all()), False, {}

    def rule(self) -> Any:
        """The node that covers most of what is left."""
        return (self.reach & ~self.covered).sum(axis=1).argmax()

    def optimum(self) -> float:
        model, solver = _solver()
        chosen = [model.new_bool_var("") for _ in self.reach]
        for row in self.reach:
            model.add_bool_or(chosen[node] for node in np.flatnonzero(row))
        model.minimize(sum(chosen))
        return -_solve(model, solver)


def l2d_instances() -> list[dict[str, np.ndarray]]:
    """A hundred 6x6 job shops, drawn as L2D draws its test set (Zhang et al., arXiv 2010.12367), and with its seed."""
    random = np.random.RandomState(200)
    return [
        dict(times=random.randint(1, 99, (6, 6)), routes=random.random_sample((6, 6)).argsort(1)) for _ in range(100)
    ]


def shortest_tour(stops: np.ndarray) -> float:
    (model, solver), arcs, length = _solver(), [], 0
    for one, other in combinations(range(len(stops)), 2):
        there, back = model.new_bool_var(""), model.new_bool_var("")
        arcs += [(one, other, there), (other, one, back)]
        length += round(1e5 * np.linalg.norm(stops[one] - stops[other])) * (there + back)
    model.add_circuit(arcs)
    model.minimize(length)
    return _solve(model, solver) / 1e5
