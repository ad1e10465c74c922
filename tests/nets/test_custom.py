import textwrap
from unittest.mock import patch

import pytest
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dtqn import DTQN, TokenDTQNExtractor
from sb3_dtqn.nets.kinds import KINDS
from sb3_dtqn.nets.tokens import Tokenizer, Tokens
from tests.helpers import ROOT, Toy, small, weights


def one_token_a_number(space, width):
    return nn.Sequential(nn.Unflatten(1, (-1, 1)), nn.Linear(1, width))


def test_a_users_tokenizer_trains_and_loads():
    network = dict(tokenizer=one_token_a_number, width=8, dense=[5])
    kwargs = dict(features_extractor_class=TokenDTQNExtractor, features_extractor_kwargs=network)
    model = small(DTQN, Toy(), policy_kwargs=kwargs)
    extractor, before = (
        model.q_net.features_extractor,
        model.q_net.features_extractor.tokenizers[0].module[1].weight.clone(),
    )
    assert extractor.positions.shape == (3, 8) and extractor(th.zeros(2, 3)).shape == (2, 5)
    model.learn(40).save("model")
    assert not th.equal(before, extractor.tokenizers[0].module[1].weight) and th.equal(
        weights(DTQN.load("model")), weights(model)
    )


def test_tokens_of_the_wrong_shape_are_named():
    with pytest.raises(ValueError, match=r"\(1, tokens, 32\), not \(1, 32\)"):
        TokenDTQNExtractor(spaces.Box(0, 1, (3,)), lambda space, width: nn.Linear(3, width))


def test_the_manuals_new_kind_of_token_is_one_class_and_one_line():
    page, names = (
        (ROOT / "docs/architecture.md").read_text(),
        dict(nn=nn, spaces=spaces, Tokenizer=Tokenizer, Tokens=Tokens),
    )
    exec(textwrap.dedent(page[page.index("    class BitTokenizer") : page.index("    KINDS = ")]), names)
    with patch.dict(KINDS, {"bits": names["BitTokenizer"], **KINDS}, clear=True):  # monkeypatch would lose the order
        for space in (spaces.MultiBinary(5), spaces.Dict(bits=spaces.MultiBinary(5), speed=spaces.Box(0, 1, (2,)))):
            small(DTQN, Toy(space), "AutoPolicy").learn(24).save("model")
            assert type(DTQN.load("model").q_net.features_extractor.tokenizers[0]) is names["BitTokenizer"]
