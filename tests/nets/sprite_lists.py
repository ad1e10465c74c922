import numpy as np
import torch as th

from sb3_dtqn.spaces import WIDTH, sprite_space

SPACE = sprite_space(20)


def lists(*lengths):
    """A random table for each number of sprites."""
    SPACE.seed(0)
    tables = th.from_numpy(np.stack([SPACE.sample() for _ in lengths])).float()
    tables[..., WIDTH].clamp_(min=1)
    for table, length in zip(tables, lengths, strict=True):
        table[length:-1] = 0
    tables[:, -1] = tables[:, -1] % 2
    return tables
