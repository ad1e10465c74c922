"""The pairwise part of ``RelativeAttention`` as a numba loop, which on a CPU beats a few dozen small tensor operations.

``RelativeAttention.mix`` is the same function in PyTorch, and the tests compare the two. numba's cache notices changes
in this file only, so the loops use nothing from other files.
"""

from typing import Any

import numba
import numpy as np
import torch as th

_KEY_SIZE = 16
_QUERY_SCALE = np.float32(_KEY_SIZE**-0.5)
_ITSELF = np.float32(-1e4)
_NEGLIGIBLE = np.float32(-17)  # a logit so far below the largest has a weight that float32 would round away
_ZERO, _HALF, _ONE, _TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)
_TAYLOR = tuple(map(np.float32, [1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1]))
# Sums may be reordered, so that they vectorise. NaN still comes through.
_compile = numba.njit(cache=True, fastmath={"reassoc", "contract", "nsz", "arcp"}, error_model="numpy")

# A row is one head of one attending token. Within a sample, rows are the last axis, so that the inner loops vectorise.


@_compile
def _exp(x: Any) -> Any:
    """exp(x) for x <= 0, as the 32nd power of a Taylor polynomial, since the library's exp doesn't vectorise."""
    small, power = x * np.float32(1 / 32), _ZERO
    for coefficient in _TAYLOR:
        power = power * small + coefficient
    for _ in range(5):
        power *= power
    return _ZERO if x < _NEGLIGIBLE else power


@_compile
def _transpose(source: Any, target: Any) -> None:
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            target[j, i] = source[i, j]


@_compile
def _forward(queries: Any, keys: Any, places: Any, seen: Any, own_places: Any, sharpness: Any, scales: Any) -> Any:
    """The weights (batch, tokens, rows), the offsets (batch, axes, rows) and the results (batch, rows, size)."""
    batch, attending, heads, _ = queries.shape
    rows, tokens, axes, n_scales = attending * heads, places.shape[1], places.shape[2], len(scales)
    weights, offsets = np.empty((batch, tokens, rows), np.float32), np.zeros((batch, axes, rows), np.float32)
    results = np.empty((batch, rows, _KEY_SIZE + 2 * axes * n_scales), np.float32)
    query, result = np.empty((_KEY_SIZE, rows), np.float32), np.empty((results.shape[2], rows), np.float32)
    largest, total = np.empty(rows, np.float32), np.empty(rows, np.float32)
    for b in range(batch):
        _transpose(queries[b].reshape(rows, -1), query)
        present = np.flatnonzero(seen[b])
        largest[:], total[:], result[:] = -np.inf, 0, 0
        for j in present:
            for r in range(rows):
                logit = _ZERO
                for d in range(_KEY_SIZE):
                    logit += query[d, r] * keys[b, j, d]
                weights[b, j, r] = logit * _QUERY_SCALE
            for a in range(axes):
                for r in range(rows):
                    weights[b, j, r] -= _HALF * sharpness[a, r] * (places[b, j, a] - own_places[b, a, r]) ** 2
            for r in range(j * heads, min((j + 1) * heads, rows)):
                weights[b, j, r] += _ITSELF
            for r in range(rows):
                largest[r] = max(largest[r], weights[b, j, r])
        for j in present:
            for r in range(rows):
                weights[b, j, r] = _exp(weights[b, j, r] - largest[r])
                total[r] += weights[b, j, r]
        for j in present:
            for r in range(rows):
                weights[b, j, r] /= total[r]
            for a in range(axes):
                for r in range(rows):
                    offsets[b, a, r] += weights[b, j, r] * (places[b, j, a] - own_places[b, a, r])
            for d in range(_KEY_SIZE):
                for r in range(rows):
                    result[d, r] += weights[b, j, r] * keys[b, j, d]
        for a in range(axes):
            for s in range(n_scales):
                first = _KEY_SIZE + a * n_scales + s
                for r in range(rows):
                    scaled = offsets[b, a, r] * scales[s]
                    decay = _exp(-_TWO * abs(scaled))
                    result[first, r] = np.copysign((_ONE - decay) / (_ONE + decay), scaled)  # tanh
                    result[first + axes * n_scales, r] = _ONE / (_ONE + scaled * scaled)
        _transpose(result, results[b])
    return weights, offsets, results


@_compile
def _backward(inputs: Any, outputs: Any, d_results: Any) -> Any:
    """The gradients of the queries, the keys and the sharpness, given all that ``_forward`` took and gave."""
    queries, keys, places, seen, own_places, sharpness, scales = inputs
    weights, offsets, _ = outputs
    (batch, tokens, rows), axes, n_scales = weights.shape, places.shape[2], len(scales)
    d_queries, d_keys, d_sharpness = np.empty_like(queries), np.zeros_like(keys), np.zeros_like(sharpness)
    query, d_query = np.empty((_KEY_SIZE, rows), np.float32), np.empty((_KEY_SIZE, rows), np.float32)
    d_result, d_offset = np.empty((d_results.shape[2], rows), np.float32), np.empty((axes, rows), np.float32)
    slopes, mean = np.empty((tokens, rows), np.float32), np.empty(rows, np.float32)
    for b in range(batch):
        _transpose(queries[b].reshape(rows, -1), query)
        _transpose(d_results[b], d_result)
        present = np.flatnonzero(seen[b])
        d_query[:], d_offset[:], mean[:] = 0, 0, 0
        for a in range(axes):
            for s in range(n_scales):
                first = _KEY_SIZE + a * n_scales + s
                for r in range(rows):
                    scaled = offsets[b, a, r] * scales[s]
                    decay, bump = _exp(-_TWO * abs(scaled)), _ONE / (_ONE + scaled * scaled)
                    slope = d_result[first, r] * _TWO * _TWO * decay / (_ONE + decay) ** 2
                    slope -= d_result[first + axes * n_scales, r] * _TWO * scaled * bump * bump
                    d_offset[a, r] += slope * scales[s]
        for j in present:  # the gradients with respect to the attention weights
            for r in range(rows):
                slope = _ZERO
                for d in range(_KEY_SIZE):
                    slope += d_result[d, r] * keys[b, j, d]
                slopes[j, r] = slope
            for a in range(axes):
                for r in range(rows):
                    slopes[j, r] += d_offset[a, r] * (places[b, j, a] - own_places[b, a, r])
            for r in range(rows):
                mean[r] += weights[b, j, r] * slopes[j, r]
        for j in present:  # back through the softmax to the logits, and from there to the inputs
            for r in range(rows):
                slopes[j, r] = weights[b, j, r] * (slopes[j, r] - mean[r])
            for a in range(axes):
                for r in range(rows):
                    d_sharpness[a, r] -= _HALF * slopes[j, r] * (places[b, j, a] - own_places[b, a, r]) ** 2
            for d in range(_KEY_SIZE):
                d_key, key = _ZERO, keys[b, j, d] * _QUERY_SCALE
                for r in range(rows):
                    d_query[d, r] += slopes[j, r] * key
                    d_key += slopes[j, r] * query[d, r] * _QUERY_SCALE + weights[b, j, r] * d_result[d, r]
                d_keys[b, j, d] = d_key
        _transpose(d_query, d_queries[b].reshape(rows, -1))
    return d_queries, d_keys, d_sharpness


class Mix(th.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: th.Tensor) -> th.Tensor:
        """Computes ``RelativeAttention.mix``, (batch, attending, heads * size).

        The inputs are unscaled queries (batch, attending, heads * 16), keys (batch, tokens, 16), places (batch, tokens,
        axes), which tokens are present (batch, tokens), the windows' sharpness (heads, axes), and the offsets' scales.
        """
        queries, keys, places, present, sharpness, scales = (np.ascontiguousarray(t.detach().numpy()) for t in tensors)
        batch, attending, _ = queries.shape
        heads = len(sharpness)
        own_places = places[:, :attending].swapaxes(1, 2).repeat(heads, axis=2)  # (batch, axes, rows)
        sharpness = np.ascontiguousarray(np.tile(sharpness.T, attending))  # (axes, rows)
        ctx.inputs = queries.reshape(batch, attending, heads, _KEY_SIZE), keys, places, present, own_places
        ctx.inputs += sharpness, scales
        ctx.outputs = _forward(*ctx.inputs)
        return th.from_numpy(ctx.outputs[2].reshape(batch, attending, ctx.outputs[2].shape[2] * heads))

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, d_results: th.Tensor) -> Any:
        batch, attending, heads, _ = ctx.inputs[0].shape
        by_row = d_results.contiguous().numpy().reshape(ctx.outputs[2].shape)
        d_queries, d_keys, d_sharpness = _backward(ctx.inputs, ctx.outputs, by_row)
        d_sharpness = d_sharpness.reshape(-1, attending, heads).sum(axis=1).T
        d_queries = d_queries.reshape(batch, attending, heads * _KEY_SIZE)
        return th.from_numpy(d_queries), th.from_numpy(d_keys), None, None, th.from_numpy(d_sharpness), None
