import pytest
import torch as th

from sb3_dtqn.nets.block import GatedBlock, GRUGate
from sb3_dtqn.nets.readouts import AttentionPool


def layer_norm(x, norm):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm.weight + norm.bias


def affine(x, linear):
    return x @ linear.weight.T + linear.bias


def naive_attention(x, attention):
    queries, keys, values = (part.chunk(attention.heads, -1) for part in affine(x, attention.qkv).chunk(3, -1))
    heads = [(q @ k.T / q.shape[-1] ** 0.5).softmax(-1) @ v for q, k, v in zip(queries, keys, values, strict=True)]
    return affine(th.cat(heads, -1), attention.out)


def naive_gate(kind, gate, x, y):
    if kind == "residual":
        return x + y
    if kind == "sigmoid":
        return x + th.sigmoid(affine(th.cat([x, y], -1), gate.linear)) * y
    (u_r, w_r), (u_z, w_z) = (rows.chunk(2, 1) for rows in gate.reset_and_update.weight.chunk(2))
    u_g, w_g = gate.candidate.weight.chunk(2, 1)
    r = th.sigmoid(y @ w_r.T + x @ u_r.T)
    z = th.sigmoid(y @ w_z.T + x @ u_z.T - gate.update_bias)
    return (1 - z) * x + z * th.tanh(y @ w_g.T + (r * x) @ u_g.T)


@pytest.mark.parametrize("kind", ["sigmoid", "gru", "residual"])
def test_block_matches_its_formula(kind):
    block = GatedBlock(width=12, heads=3, ff_width=20, gate=kind).double()
    for parameter in block.parameters():
        parameter.data.normal_(std=0.5)
    batch = th.randn(2, 5, 12, dtype=th.double)
    for x, actual in zip(batch, block(batch), strict=True):
        x = naive_gate(
            kind, block.attention_gate, x, naive_attention(layer_norm(x, block.attention_norm), block.attention)
        )
        x = naive_gate(
            kind, block.ff_gate, x, affine(affine(layer_norm(x, block.ff_norm), block.ff[0]).relu(), block.ff[2])
        )
        th.testing.assert_close(actual, layer_norm(x, block.out_norm))


def test_gru_gate_starts_nearly_shut():
    assert GRUGate(4, 0.0).update_bias.tolist() == [2.0] * 4


def test_attention_pool_by_hand():
    pool = AttentionPool(2)
    pool.query.data = th.tensor([[th.tensor(3.0).log()], [0.0]])  # weights 3/4 and 1/4
    th.testing.assert_close(pool(th.tensor([[[1.0, 4.0], [0.0, 8.0]]])), th.tensor([[0.75, 5.0]]))
