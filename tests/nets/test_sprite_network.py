from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch as th
from PIL import Image
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn import (
    DTQN,
    AttentionMap,
    PlayerDTQNExtractor,
    SpriteDTQNExtractor,
    load_agent,
    load_checkpoint,
    make_agent,
    make_atari,
)
from sb3_dtqn.evaluation.control import play_control
from sb3_dtqn.evaluation.play import Strategy
from sb3_dtqn.nets.relative import RelativeAttention, Scene
from sb3_dtqn.spaces import WIDTH
from sb3_dtqn.viewing.sprites import SpriteAttention
from tests.helpers import BREAKOUT, cli, images, refused, small, weights
from tests.nets.sprite_lists import SPACE, lists

SETTINGS = pytest.mark.parametrize("settings", [{}, dict(depth=2, gate="gru"), dict(depth=0), dict(attention=False)])
EXTRACTORS = pytest.mark.parametrize("kind", [SpriteDTQNExtractor, PlayerDTQNExtractor])


@SETTINGS
@EXTRACTORS
def test_order_padding_and_the_rest_of_the_batch_change_nothing(settings, kind):
    extractor, tables = kind(SPACE, **settings).eval(), lists(0, 1, 5, 12, 20)
    together = extractor(tables)
    assert together.isfinite().all() and len(together.unique(dim=0)) == 5
    th.testing.assert_close(th.cat([extractor(table[None]) for table in tables]), together, atol=1e-4, rtol=0)
    littered = th.where(tables[..., WIDTH, None] > 0, tables, 7.0)
    littered[..., WIDTH], littered[:, -1] = tables[..., WIDTH], tables[:, -1]
    th.testing.assert_close(extractor(littered[:, [*th.randperm(20), 20]]), together, atol=1e-4, rtol=0)


def test_the_work_follows_the_longest_list():
    extractor, shapes = SpriteDTQNExtractor(SPACE), []
    extractor.blocks[0].register_forward_hook(lambda _, given, out: shapes.append((given[0].shape[1], out.shape[1])))
    extractor(lists(2, 5)), extractor(lists(3, 17))
    assert shapes == [(5, 5), (17, 12)]


def test_attention_is_a_gaussian_window_and_returns_the_offset():
    attention, tokens, places = RelativeAttention(8, 4), th.randn(1, 6, 8), 60 * th.rand(1, 6, 2)
    valid = th.tensor([[True] * 5 + [False]])
    keys, rows = attention.key(tokens[0]), []
    for i in range(3):
        heads = []
        for query, window in zip(
            attention.query(tokens[0, i]).chunk(4), (4 * attention.log_windows).exp(), strict=True
        ):
            others = [j for j in range(5) if j != i]
            offsets = places[0, others] - places[0, i]
            shares = (keys[others] @ query / 4 - ((offsets / window) ** 2).sum(dim=1) / 2).softmax(dim=0)
            scaled = ((shares @ offsets)[:, None] / th.tensor([4, 16, 64])).flatten()
            heads += [shares @ keys[others], scaled.tanh(), 1 / (1 + scaled**2)]
        rows.append(attention.out(th.cat(heads)))
    for shift in (0, th.tensor([30, -50])):
        ours = attention(tokens, Scene(places + shift, valid, 3))[0]
        th.testing.assert_close(ours, th.stack(rows), atol=1e-4, rtol=0)


@SETTINGS
def test_the_last_sprite_by_rank_reaches_the_features(settings):
    tables = lists(20, 20)
    tables[1] = tables[0]
    dullest = SpriteDTQNExtractor(SPACE).tokenizers[0].ranked(tables)[0, -1]
    tables[1, (tables[1] == dullest).all(dim=1)] = 0
    assert not th.allclose(*SpriteDTQNExtractor(SPACE, **settings)(tables), atol=1e-6)


def test_attending_means_nothing_without_attention():
    with pytest.warns(UserWarning, match="attending=4 has no effect"):
        SpriteDTQNExtractor(SPACE, attention=False, attending=4)


@pytest.mark.parametrize("policy", ["ConvPolicy", "ViTPolicy", "ProjectionPolicy", "DCQNPolicy"])
def test_pixel_networks_refuse_sprites(policy):
    with pytest.raises(ValueError, match="dtqn/conv"):
        make_agent(BREAKOUT, policy=f"sb3_dtqn.nets.policies.{policy}", n_envs=1)


def test_the_sprite_config_says_when_it_does_not_apply():
    with pytest.warns(UserWarning, match="changes nothing for CartPole-v1"):
        make_agent("CartPole-v1", "dtqn/sprites")


def test_other_observations_are_refused():
    with pytest.raises(ValueError, match='observation="sprites"'):
        SpriteDTQNExtractor(images(4, 84, 84))
    with pytest.raises(ValueError, match="leave normalize out"):
        make_agent(BREAKOUT, normalize=True)
    with pytest.raises(ValueError, match=r"not sprites: .* dtqn/conv"):
        make_agent(BREAKOUT, random_shift=2, n_envs=1)
    with pytest.raises(ValueError, match="enjoy --attention"):
        AttentionMap(SpriteDTQNExtractor(SPACE))
    env = VecNormalize(make_atari(BREAKOUT, seed=0, observation="sprites"))
    with pytest.raises(ValueError, match="norm_obs=False"):
        PPO("MlpPolicy", env, policy_kwargs=dict(features_extractor_class=SpriteDTQNExtractor), seed=0).learn(48)


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings"),
    [
        (DQN, "MlpPolicy", dict(learning_starts=8, buffer_size=100)),
        (PPO, "MlpPolicy", dict(n_steps=16, batch_size=16, n_epochs=1)),
        (DTQN, "MlpPolicy", dict(learning_starts=8, buffer_size=100, bf16=True)),
    ],
)
@EXTRACTORS
def test_stock_algorithms_train_it_and_load_it(algorithm, policy, settings, kind):
    env, network = make_atari(BREAKOUT, observation="sprites"), dict(features_extractor_class=kind)
    model = algorithm(policy, env, policy_kwargs=network, seed=0, device="cpu", **settings)
    before = model.policy.parameters_to_vector()
    model.learn(32).save("model")
    after = algorithm.load("model").policy.parameters_to_vector()
    assert np.isfinite(after).all() and (after != before).any() and (after == model.policy.parameters_to_vector()).all()


def test_auto_policy_knows_sprites():
    model = small(DTQN, make_atari(BREAKOUT, observation="sprites"), "AutoPolicy")
    assert isinstance(model.q_net.features_extractor, SpriteDTQNExtractor)


def test_under_the_control_an_agent_sees_the_films_sprites_and_its_own_actions():
    env, seen, film = make_atari(BREAKOUT, observation="sprites", max_sprites=20), [], lists(3).short().numpy()
    play_control(env, Strategy(lambda shown, *_: seen.append(shown[0]) or np.array([2])), [film[:1]], 1, 0, 6)
    assert (seen[-1][:-1] == film[0, :-1]).all() and seen[-1][-1, -20:].tolist() == [0, 0, 0, 1, 0] * 4


@pytest.mark.parametrize("readout", [None, "set", "mean", "attention"])
def test_the_picture_marks_what_the_read_out_takes(readout):
    extractor, tables = SpriteDTQNExtractor(SPACE, readout=readout), th.zeros(1, *SPACE.shape)
    tables[0, :2, 1:5] = th.tensor([[10, 20, 8, 8], [100, 120, 8, 8]])
    view = SpriteAttention(extractor)
    extractor(tables)
    picture = view.overlay(np.zeros((210, 160, 3), np.uint8))
    assert view.shares.shape == (2,)
    assert view.gazes[0].tolist() == [[0, 1]] * 4 and view.shares.sum() == pytest.approx(1)
    assert picture.shape == (630, 640, 3) and picture[58, 38].tolist() == [255, 60, 30]
    assert picture[(72 + 372) // 2, (56 + 416) // 2].tolist() == [80, 230, 255]  # halfway between their centres


@pytest.mark.slow
def test_a_run_resumes_exports_scores_and_is_filmed(capsys):
    run = Path(f"logs/dtqn/{BREAKOUT}_1")
    train = ["train", "--env", BREAKOUT, "--eval-freq", -1, "-params", "n_envs:2", "learning_starts:8"]
    cli(*train, "-n", 32, "-conf", "dtqn/sprites")
    cli("train", "--resume", run, "-n", 48)
    model = load_checkpoint(run, DTQN, env := make_atari(BREAKOUT, 2, observation="sprites"), device="cpu")
    assert model.replay_buffer.size() == 24
    cli("export", run, "-o", "agent.safetensors")
    assert th.equal(weights(load_agent("agent.safetensors", device="cpu")), weights(model))
    cli("export", "agent.safetensors", "-o", "agent.onnx")
    tables = np.concatenate([env.reset(), np.zeros((1, *env.observation_space.shape), np.int16)])
    exported = onnxruntime.InferenceSession("agent.onnx").run(None, {"observations": tables})[0]
    np.testing.assert_allclose(exported, model.q_net.eval()(th.from_numpy(tables)).detach(), atol=1e-4)
    cli("eval", "agent.safetensors", "--eval-episodes", 2, "--held-episodes", 0, "--control", "--max-steps", 10)
    assert "agent, unrelated screens" in capsys.readouterr().out
    cli("enjoy", "agent.safetensors", "-n", 3, "--video", "out.gif", "--attention")
    with Image.open("out.gif") as video:
        assert video.size == (640, 630)
    cli(*train, "-n", 4, "-i", "agent.safetensors")
    assert "All of its weights are kept" in capsys.readouterr().out
    assert "dtqn/conv" in refused(capsys, *train, "--vec-env", "ale")
