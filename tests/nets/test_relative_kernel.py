import pytest
import torch as th

from sb3_dtqn.nets.relative import RelativeAttention, Scene


@pytest.mark.parametrize(("tokens", "attending", "axes"), [(1, 1, 2), (7, None, 1), (40, 12, 2), (5, 12, 3)])
def test_the_loop_gives_what_pytorch_does_and_the_same_gradients(tokens, attending, axes):
    attention, x = RelativeAttention(8, 4, axes), th.randn(6, tokens, 8, requires_grad=True)
    places, present = 30 * th.randn(6, tokens, axes), th.rand(6, tokens) < 0.7
    present[0], present[1] = False, True
    pull = th.randn(6, tokens, 4 * (16 + 6 * axes))[:, :attending] * present[:, :attending, None]
    inputs = [x, attention.query.weight, attention.key.weight, attention.key.bias, attention.log_windows]

    def results(mix):
        out = mix(x, Scene(places, present, attending)) * pull
        return [out, *th.autograd.grad(out.sum(), inputs)]

    for ours, theirs in zip(results(attention.mix_on_cpu), results(attention.mix), strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-4


def test_nan_comes_through():
    x, places = th.full((1, 2, 8), th.nan), th.zeros(1, 2, 2)
    assert RelativeAttention(8, 4)(x, Scene(places, th.ones(1, 2, dtype=bool))).isnan().all()
