import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.dqn.policies import CnnPolicy

from sb3_dtqn.nets.heads import Histogram
from sb3_dtqn.nets.policies import ConvPolicy, QPolicy, ViTPolicy
from tests.helpers import images


def make(cls, space=None, **kwargs):
    return cls(space or images(4, 36, 36), spaces.Discrete(2), lambda _: 1e-3, **kwargs)


def test_no_hidden_layers_are_added_and_the_optimizer_is_fused_adamw():
    policy = make(ViTPolicy)
    assert len(policy.q_net.q_net) == 1
    assert type(policy.optimizer) is th.optim.AdamW and policy.optimizer.defaults["fused"]
    assert make(QPolicy, spaces.Box(0, 1, (3,))).net_arch == [64, 64]


def test_plain_network_is_sb3s():
    ours, stock = make(ConvPolicy, features_extractor_class=NatureCNN), make(CnnPolicy)
    ours.load_state_dict(stock.state_dict())
    pixels = th.randint(256, (2, 4, 36, 36), dtype=th.uint8)
    assert th.equal(ours.q_net(pixels), stock.q_net(pixels))


@pytest.mark.parametrize(
    ("head", "outputs", "expected"),
    [
        (dict(dueling=True), [10.0, 1.0, 3.0], [9.0, 11.0]),
        # Bins centred on 1 and 3, with probabilities (1/4, 3/4) and (1/2, 1/2).
        (dict(head=Histogram(0, 4, 2)), [0.0, th.tensor(3.0).log(), 5.0, 5.0], [2.5, 2.0]),
    ],
)
def test_heads_by_hand(head, outputs, expected, tmp_path):
    policy = make(QPolicy, spaces.Box(0, 1, (3,)), net_arch=[], **head)
    policy.q_net.q_net[-1].weight.data.zero_()
    policy.q_net.q_net[-1].bias.data = th.tensor(outputs)
    policy.save(tmp_path / "policy")
    for each in (policy, QPolicy.load(tmp_path / "policy", device="cpu")):
        assert each.q_net(th.rand(1, 3))[0].tolist() == pytest.approx(expected)
