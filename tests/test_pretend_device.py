"""Every kind of network trains on a device that isn't the CPU, so that a tensor left behind fails without a GPU.

One subprocess runs this file, and with it all of ``CHECKS``. Give it their names to run only those.
"""

import json
import sys
import traceback
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_dtqn import (
    DTQN,
    ConvDTQNExtractor,
    DCQNExtractor,
    DTQNExtractor,
    GridDTQNExtractor,
    HistoryWrapper,
    LossSwitchCallback,
    ProjectionDTQNExtractor,
    make_atari,
)
from sb3_dtqn.nets.choices import ChoiceNetwork
from sb3_dtqn.nets.picking import PickingNetwork
from sb3_dtqn.nets.policies import PlayerPolicy, SpritePolicy
from tests import pretend_device
from tests.helpers import BREAKOUT, ROOT, Toy, images, python, small, weights

DEVICE = pretend_device.NAME
STEPS = 32  # three updates
ITEM, BOARD, TABLE = spaces.Box(-9, 9, (3,)), spaces.Box(-1, 4, (3, 3), np.int64), spaces.Box(-9, 9, (5, 3))
LIST = spaces.Sequence(ITEM, stack=True)
MIXED = spaces.Dict(camera=images(3, 36, 36), board=BOARD, cars=TABLE, speed=ITEM, gear=spaces.Discrete(3, start=1))
HISTOGRAM = dict(double_q=True, loss="hl_gauss", value_range=(-10, 10), terminal_value=-3)
PARTS = [[0, 0], [1, 0], [0, 1], [1, 1]]


class Masked(Toy):
    def action_masks(self):
        return np.arange(self.action_space.n) != self.steps % self.action_space.n


def toy(space=ITEM, actions=None, kind=Toy):
    env = kind(space)
    env.action_space = actions or spaces.Discrete(4)
    return env


def agent(env, policy="AutoPolicy", algorithm=DTQN, **settings):
    # With little exploration, the network acts too.
    shared = dict(device=DEVICE, train_freq=4, exploration_initial_eps=0.1, exploration_fraction=1)
    return small(algorithm, env, policy, **shared | settings)


def on_pixels(extractor):
    policy_kwargs = dict(features_extractor_class=extractor)
    return agent(toy(images(4, 36, 36)), "CnnPolicy", policy_kwargs=policy_kwargs, random_shift=2)


def picking(dueling):
    network = dict(picks=True, features_extractor_kwargs=dict(position=[0, 1]))
    model = agent(toy(LIST), policy_kwargs=network, dueling=dueling)
    assert isinstance(model.q_net, ChoiceNetwork if dueling else PickingNetwork)
    return model


AGENTS = {
    "vit": partial(on_pixels, DTQNExtractor),
    "projection": partial(on_pixels, ProjectionDTQNExtractor),
    "conv": partial(on_pixels, ConvDTQNExtractor),
    "dcqn": partial(on_pixels, DCQNExtractor),
    "sprites": lambda: agent(make_atari(BREAKOUT, observation="sprites"), SpritePolicy, lost_life_value=-1),
    "player": lambda: agent(make_atari(BREAKOUT, observation="sprites"), PlayerPolicy, annealing_cycles=2),
    "history": lambda: agent(HistoryWrapper(toy(), 5), "HistoryPolicy", **HISTOGRAM),
    "vector": lambda: agent(toy(), **HISTOGRAM),
    "grid": lambda: agent(toy(BOARD)),
    "rows": lambda: agent(toy(TABLE)),
    "dict": lambda: agent(toy(MIXED)),
    "list with picks": partial(picking, True),
    "list with a head for each pick": partial(picking, False),
    "actions of items": lambda: agent(toy(LIST, actions=spaces.MultiDiscrete([3, 3]))),
    "graph": lambda: agent(toy(spaces.Graph(*[spaces.Box(0, 1, (2,))] * 2), actions=spaces.Discrete(4))),
    "choices": lambda: agent(toy(actions=spaces.MultiDiscrete([2, 3], start=[0, -1]))),
    "masks": lambda: agent(toy(kind=Masked), action_masking=True, double_q=True, gap_weight=0.5),
    "habits": lambda: agent(toy(), habit_noise=0.5),
    "action_parts": lambda: agent(toy(), action_parts=PARTS),
    "priorities": lambda: agent(toy(), prioritized_replay=True),
}


def trains(model, callback=None):
    before = weights(model)
    assert model.learn(STEPS, callback)._n_updates == 3
    assert {tensor.device.type for tensor in (*model.policy.parameters(), *model.policy.buffers())} == {DEVICE}
    assert weights(model).isfinite().all() and not th.equal(weights(model), before)
    observations = model.env.reset()
    masks = dict(action_masks=model.env.env_method("action_masks")) if getattr(model, "action_masking", False) else {}
    assert model.predict(observations, deterministic=True, **masks)[0][0] in model.action_space

    values = model.q_net(model.policy.obs_to_tensor(observations)[0]).numpy(force=True)
    on_cpu = model.q_net.cpu()(model.policy.cpu().obs_to_tensor(observations)[0])
    np.testing.assert_allclose(values, on_cpu.detach(), atol=1e-4)


def stock_dqn_trains_under_the_loss_switch():
    model = agent(toy(), "MlpPolicy", DQN)
    trains(model, LossSwitchCallback())
    assert model.loss_switch.loss == "huber"


def mixing_devices_raises():
    here, there = th.ones(2, 2), th.ones(2, 2, device=DEVICE)
    for mix in (
        lambda: there + here,
        lambda: here * there,
        lambda: there @ here,
        lambda: th.cat([there, here]),
        lambda: th.stack([there.sum(), here.sum()]),
        lambda: th.where(here > 0, there, 0),
        lambda: there.gather(0, here.long()),
        lambda: here[there.long()],
        lambda: here.sum().add_(there.sum()),
        lambda: th.nn.Linear(2, 2)(there),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(TypeError, match="to numpy"):
        there.numpy()


def what_cuda_allows_is_allowed():
    there = th.arange(3.0, device=DEVICE)
    assert (there * th.tensor(2.0))[th.tensor([2, 1])].tolist() == [4, 2]
    assert there.copy_(th.ones(3)).device.type == DEVICE and th.zeros(3).copy_(there).tolist() == [1, 1, 1]


def a_tensor_left_on_the_cpu_stops_training():
    model = agent(toy(BOARD))
    tokenizer = model.q_net.features_extractor.tokenizers[0]
    tokenizer.offsets = tokenizer.offsets.cpu()
    with pytest.raises(RuntimeError, match="same device"):
        model.learn(STEPS)


def a_grid_code_out_of_range_is_named_as_on_the_cpu():
    def message(device, space, use, code):
        model = agent(toy(space), device=device)
        board = np.full(BOARD.shape, code)
        with pytest.raises(ValueError, match=f"codes run from -1 to 4, but it got {code}") as caught:
            use(model, board if space is BOARD else {"board": board, "speed": np.zeros(3)})
        return str(caught.value)

    def act(model, observation):
        model.predict(observation, deterministic=True)

    def replay(model, observation):
        model.replay_buffer.add(observation, observation, np.array(0), 1.0, True, [{}])
        model.train(1)

    for space, code in ((BOARD, 5), (spaces.Dict(board=BOARD, speed=ITEM), -2)):
        for use in (act, replay):
            assert message(DEVICE, space, use, code) == message("cpu", space, use, code)
    with pytest.raises(ValueError, match="codes run from"):  # as under a stock algorithm
        GridDTQNExtractor(BOARD).to(DEVICE)(th.full((1, 3, 3), 5, device=DEVICE))


def checking_grid_codes_makes_no_update_wait():
    def waits(model):
        model.learn(STEPS)
        pretend_device.waits.clear()
        model.train(1)
        return len(pretend_device.waits)

    # Off CUDA, the optimizer's step waits, whatever the network.
    coded = agent(toy(BOARD))
    assert waits(coded) == waits(agent(toy())) > 0
    with pytest.raises(ValueError, match="codes run from"):  # the tokenizer's own check is back
        coded.predict(np.full(BOARD.shape, 5), deterministic=True)


CHECKS = {name: lambda make=make: trains(make()) for name, make in AGENTS.items()} | {
    check.__name__: check
    for check in (
        stock_dqn_trains_under_the_loss_switch,
        mixing_devices_raises,
        what_cuda_allows_is_allowed,
        a_tensor_left_on_the_cpu_stops_training,
        a_grid_code_out_of_range_is_named_as_on_the_cpu,
        checking_grid_codes_makes_no_update_wait,
    )
}


@pytest.mark.slow
def test_every_check_passes_on_the_pretend_device(monkeypatch):
    """One test, or each of pytest's workers would start the subprocess again."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    passed = python("-m", "tests.test_pretend_device", timeout=600).splitlines()[-1]
    assert json.loads(passed) == list(CHECKS)


def main(names):
    pretend_device.register()
    passed = []
    for name in names:
        try:
            CHECKS[name]()
            passed.append(name)
        except (Exception, pytest.fail.Exception):
            print(f"FAILED: {name}\n{traceback.format_exc()}")
    print(json.dumps(passed))
    return int(passed != names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(CHECKS)))
