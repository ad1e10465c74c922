from pathlib import Path

import pytest
import torch as th

from sb3_dtqn.sb3.torch import clipped_step, fused_step, has_native_bf16, short_softmax


@pytest.mark.parametrize(("skip", "momentum"), [(False, 0.1 * 8 / 4), (True, 0)])
def test_fused_adam_divides_by_grad_scale_and_skips_on_found_inf(skip, momentum):
    weight = th.nn.Parameter(th.ones(1))
    weight.grad, optimizer = th.tensor([8.0]), th.optim.AdamW([weight], fused=True)
    fused_step(optimizer, th.tensor(4.0), th.tensor(skip))
    assert optimizer.state[weight]["exp_avg"].item() == pytest.approx(momentum)
    assert (weight.item() == 1) == skip and optimizer.state[weight]["step"] == (not skip)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="only Linux lists the processor's features there")
def test_bfloat16_is_native_where_the_processor_says_so():
    assert has_native_bf16(th.device("cpu")) == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_foreach_norm_gives_each_tensors_norm():
    weights = [th.nn.Parameter(th.zeros(1)), th.nn.Parameter(th.zeros(1))]
    loss = (3 * weights[0] + 4 * weights[1]).sum()
    loss.backward()
    assert clipped_step(th.optim.SGD(weights, lr=1), loss, max_grad_norm=None) == 5
    assert [weight.item() for weight in weights] == [-3, -4]


@pytest.mark.parametrize("n", [1, 15, 16, 17])
def test_a_padded_softmax_has_the_plain_ones_values_and_gradient(n):
    logits, upstream = th.randn(3, 4, n, requires_grad=True), th.randn(3, 4, n)
    results = short_softmax(logits), logits.softmax(dim=-1)
    th.testing.assert_close(*results)
    th.testing.assert_close(*(th.autograd.grad(result, logits, upstream) for result in results))
