import pytest
import torch as th

from sb3_dtqn.compat.torch import fused_step, has_native_bf16


@pytest.mark.parametrize(("skip", "momentum"), [(False, 0.1 * 8 / 4), (True, 0)])
def test_fused_adam_divides_by_grad_scale_and_skips_on_found_inf(skip, momentum):
    weight = th.nn.Parameter(th.ones(1))
    weight.grad, optimizer = th.tensor([8.0]), th.optim.AdamW([weight], fused=True)
    fused_step(optimizer, th.tensor(4.0), th.tensor(skip))
    assert optimizer.state[weight]["exp_avg"].item() == pytest.approx(momentum)
    assert (weight.item() == 1) == skip and optimizer.state[weight]["step"] == (not skip)


def test_torch_says_whether_the_cpu_has_bfloat16():
    assert not has_native_bf16(th.device("cpu")) or th.backends.cpu.get_cpu_capability() == "AVX512"
