"""Small problems whose best policy is known exactly, each drawn from a seed."""

import gymnasium as gym
import numpy as np

from sb3_dtqn import make_agent


class Solvable(gym.Env):
    """One decision in one of a few situations. It may pay late, or be a gamble whose usual outcome misleads."""

    def __init__(self, seed):
        draw = np.random.default_rng(seed)
        self.kind = str(draw.choice(["plain", "late", "rare"]))
        shape = (2, 2) if self.kind == "rare" else (draw.integers(2, 5), draw.integers(2, 5))
        self.best, self.unit = draw.integers(shape[1], size=shape[0]), 10 ** draw.uniform(-4, 4)
        is_best = self.best[:, None] == np.arange(shape[1])
        # The best action pays 3 and the others 1 or less; or it costs 1 and the others 3 or more; or the signs differ.
        self.means = np.where(is_best, 3, draw.uniform(0, 1, shape)) - draw.choice([0, 2, 4])
        chosen = draw.random(shape) < 0.5
        self.delays = chosen * (draw.choice([3, 10, 30]) if self.kind == "late" else 0)
        self.misleads = chosen * np.where(is_best, -3.5, 3.5) * (self.kind == "rare")
        self.rarity = draw.choice([0.2, 0.05])
        self.steps = {"plain": 3_000, "late": 4_000 + 400 * int(self.delays.max()), "rare": 12_000}[self.kind]

        self.dtype = np.dtype(draw.choice(["float32", "float64", "int64", "uint8"]))
        whole = self.dtype.kind != "f"
        self.scale = {"uint8": 1, "int64": 10 ** draw.integers(4)}.get(self.dtype.name, 10 ** draw.uniform(-4, 4))
        self.offset = self.scale * draw.choice([0, 100])
        high = 255 if self.dtype == np.uint8 else (self.offset + 40 * self.scale) * draw.choice([1, 1000])
        self.observation_space = gym.spaces.Box(0, int(high) if whole else high, (3,), self.dtype.type)
        self.action_space = gym.spaces.Discrete(shape[1])

    def __repr__(self):
        return f"{self.kind}, delay {self.delays.max()}, rewards of {self.unit:.0e}, {self.dtype} of {self.scale:.0e}"

    def show(self, situation, taken=-1, wait=0):
        return (np.array([situation, taken + 1, wait]) * self.scale + self.offset).astype(self.dtype)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.situation, self.taken = self.np_random.integers(len(self.best)), None
        return self.show(self.situation), {}

    def step(self, action):
        if self.taken is None:
            self.taken, self.wait = action, self.delays[self.situation, action] + 1
        self.wait -= 1
        luck = 1 - (self.np_random.random() < self.rarity) / self.rarity  # its mean is 0
        payment = self.means[self.situation, self.taken] + luck * self.misleads[self.situation, self.taken]
        return (
            self.show(self.situation, self.taken, self.wait),
            self.unit * payment * (not self.wait),
            not self.wait,
            False,
            {},
        )


def is_solved(seed):
    """Whether the default agent finds the best action in every situation."""
    problem = Solvable(seed)
    model = make_agent(lambda: Solvable(seed), seed=seed, device="cpu").learn(problem.steps)
    firsts = np.array([problem.show(situation) for situation in range(len(problem.best))])
    return np.array_equal(model.predict(firsts, deterministic=True)[0], problem.best)


class Lanes(gym.Env):
    """Up to 20 decisions, each in one of a few lanes, with chance, loops, disasters and a time limit.

    Its tables give the discounted return of any policy exactly. A state is ``stage * lanes + lane``.
    """

    GAMMA = 0.99

    def __init__(self, seed):
        draw = np.random.default_rng([seed, 1])
        self.depth, self.lanes, n_actions = (int(draw.integers(*ends)) for ends in [(2, 21), (2, 4), (2, 5)])
        self.slip, self.noise = draw.choice([0, 0.1, 0.3]), draw.choice([0, 0.3])
        self.unit, self.form = 10 ** draw.uniform(-2, 2), str(draw.choice(["number", "pair", "vector"]))
        self.limit, self.steps = int(self.depth * draw.uniform(1.2, 3)) + 1, 5_000 + 1_000 * self.depth
        self.end = n_states = self.depth * self.lanes
        stages, shape = np.arange(n_states)[:, None] // self.lanes, (n_states, n_actions)

        # Most actions lead on. The others stay or go back, at a cost. Either may slip into any lane.
        loops = (draw.random(shape) < 0.15) & (np.arange(n_actions) != draw.integers(n_actions, size=(n_states, 1)))
        next_stages = np.where(loops, np.maximum(stages - draw.integers(2, size=shape), 0), stages + 1)
        lanes = (1 - self.slip) * np.eye(self.lanes)[draw.integers(self.lanes, size=shape)] + self.slip / self.lanes
        chances = np.eye(self.depth + 1)[next_stages][..., None] * lanes[..., None, :]
        self.chances = chances.reshape(*shape, -1)  # (states, actions, next states); from `end` on they are terminal
        paid = (stages == self.depth - 1) | (draw.random() < 0.5)  # at every step, or only at the last
        costs = 0.1 + (next_stages < stages) * paid[0]  # so that going round in circles never pays
        self.rewards = np.where(loops, -costs, paid * draw.uniform(0.1, 1, shape))

        # Beside the best path lie disasters, and a way out that pays at once but less.
        for kind in draw.choice(["costly", "fatal", "way out"], 4, p=[0.5, 0.25, 0.25]):
            values = self.best_values()
            state = draw.choice(self.path(values.argmax(axis=1)))
            action = draw.choice(np.delete(np.arange(n_actions), values[state].argmax()))
            self.rewards[state, action] = 0.6 * values[state].max() if kind == "way out" else -draw.uniform(2, 10)
            if kind != "costly":
                self.chances[state, action] = np.arange(self.chances.shape[-1]) == self.end

        self.action_space = gym.spaces.Discrete(n_actions)
        self.observation_space = {
            "number": gym.spaces.Discrete(n_states + self.lanes),
            "pair": gym.spaces.MultiDiscrete([self.depth + 1, self.lanes]),
            "vector": gym.spaces.Box(0, 20, (2,)),
        }[self.form]

    def __str__(self):
        return (
            f"{self.depth} decisions, {self.lanes} lanes, {self.action_space.n} actions, slip {self.slip}, "
            f"noise {self.noise}, shown as a {self.form}"
        )

    def values(self, policy):
        """The Q-values (states, actions) of always following a policy, which is an action for each state."""
        onward, taken = self.GAMMA * self.chances[..., : self.end], (np.arange(self.end), policy)
        return self.rewards + onward @ np.linalg.solve(np.eye(self.end) - onward[taken], self.rewards[taken])

    def best_values(self):
        """By policy iteration."""
        values = self.values(np.zeros(self.end, int))
        while not np.allclose(better := self.values(values.argmax(axis=1)), values, rtol=0, atol=1e-12):
            values = better
        return values

    def path(self, policy):
        """The states that a policy passes if it never slips."""
        states = [0]
        while (state := self.chances[states[-1], policy[states[-1]]].argmax()) < self.end and state not in states:
            states.append(state)
        return states

    def show(self, state):
        if self.form == "number":
            return int(state)
        return np.array(divmod(state, self.lanes), self.observation_space.dtype)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.time = 0
        return self.show(0), {}

    def step(self, action):
        reward = self.rewards[self.state, action]
        reward *= 1 + self.noise * self.np_random.normal()
        chances = self.chances[self.state, action].cumsum()
        self.state, self.time = int(chances.searchsorted(self.np_random.random() * chances[-1], "right")), self.time + 1
        return self.show(self.state), self.unit * reward, self.state >= self.end, self.time == self.limit, {}

    def loss(self, model):
        """The share of the best return that the model's greedy play loses."""
        policy = model.predict(np.array([self.show(state) for state in range(self.end)]), deterministic=True)[0]
        best = self.best_values()[0].max()
        return (best - self.values(policy)[0, policy[0]]) / abs(best)


def log_random_play(model, env, steps, seed=0):
    """Adds so many random steps to the replay buffer of a model that has one environment."""
    observation, _ = env.reset(seed=seed)
    for action in np.random.default_rng(seed).integers(env.action_space.n, size=steps):
        following, reward, terminated, truncated, info = env.step(action)
        info = {**info, "TimeLimit.truncated": truncated and not terminated}
        model.replay_buffer.add(observation, following, action, reward, terminated or truncated, [info])
        observation = env.reset()[0] if terminated or truncated else following


def loss_on_lanes(seed, from_log=False, **settings):
    """What the default agent loses of the best return. From a log, it gets as many steps and updates as in play."""
    problem = Lanes(seed)
    if not from_log:
        return problem.loss(make_agent(lambda: Lanes(seed), seed=seed, device="cpu", **settings).learn(problem.steps))
    model = make_agent(problem, seed=seed, device="cpu", **settings)
    log_random_play(model, problem, problem.steps, seed)
    model.train(problem.steps // 8)
    return problem.loss(model)
