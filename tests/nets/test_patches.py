import pytest
import torch as th

from sb3_dtqn import ConvDTQNExtractor, DTQNExtractor, ProjectionDTQNExtractor
from sb3_dtqn.nets.block import SelfAttention
from tests.helpers import images


def assert_close_in_bf16(module, exact, fast):
    parameters, direction = list(module.parameters()), th.randn_like(exact)
    expected, actual = ([out, *th.autograd.grad((out * direction).sum(), parameters)] for out in (exact, fast.float()))
    assert (actual[0] - expected[0]).norm() < 0.02 * expected[0].norm()
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        assert (ours - theirs).norm() < 0.15 * theirs.norm()  # rounding flips a few ReLUs


@pytest.mark.parametrize(
    ("extractor", "shape", "settings"),
    [
        (ConvDTQNExtractor, (4, 84, 84), {}),
        (ConvDTQNExtractor, (3, 30, 45), dict(stem=[(8, 3, 3), (8, 2, 2)], patch_size=4, motion_gain=1)),
        (ConvDTQNExtractor, (1, 36, 48), dict(patch_size=5)),
        (DTQNExtractor, (4, 84, 84), {}),
    ],
)
@pytest.mark.parametrize("layout", [th.contiguous_format, th.channels_last])
def test_bytes_give_the_tokens_and_gradients_of_the_convolutions(extractor, shape, settings, layout):
    network, pixels = extractor(images(*shape), **settings), th.randint(256, (5, *shape), dtype=th.uint8)
    assert network.takes_bytes
    with th.autocast("cpu", th.bfloat16):
        fast = network.tokenizers[0](pixels.contiguous(memory_format=layout)).values
    assert_close_in_bf16(network.tokenizers[0], network.tokenizers[0](pixels / 255).values, fast)


def test_other_networks_keep_the_ordinary_way():
    class Own(ConvDTQNExtractor):
        def forward(self, observations):
            return 2 * super().forward(observations)

    space = images(4, 84, 84)
    others = [Own(space), ProjectionDTQNExtractor(space), ConvDTQNExtractor(images(4, 84, 80))]
    others += [ConvDTQNExtractor(space, **setting) for setting in (dict(centre_pixels=True), dict(per_frame=True))]
    assert not any(network.takes_bytes for network in [*others, ConvDTQNExtractor(space, stem=[(8, 6, 3)])])


@pytest.mark.parametrize("bias", [None, th.full((1, 1, 7, 7), -th.inf).triu(1)])
def test_attention_in_bf16(bias):
    attention, tokens = SelfAttention(12, 3), 3 * th.randn(5, 7, 12)
    with th.autocast("cpu", th.bfloat16):
        fast = attention(tokens, bias)
    assert_close_in_bf16(attention, attention(tokens, bias), fast)
