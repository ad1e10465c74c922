from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch as th
from PIL import Image, ImageSequence

from sb3_dtqn import ConvDTQNExtractor, DTQNExtractor
from sb3_dtqn.viewing.attention import AttentionMap
from tests.helpers import BREAKOUT, cli, images, refused

ENJOY = ["enjoy", "--env", BREAKOUT, "-n", 12]


def train(config):
    cli("train", "--env", BREAKOUT, "-conf", config, "-n", 4, "--eval-freq", -1, "-params", "n_envs:1")


def test_videos_need_no_screen(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    train("dtqn/conv")
    cli(*ENJOY, "--video=-odd name.mp4")
    assert imageio_ffmpeg.count_frames_and_secs(Path("-odd name.mp4").resolve())[0] == 12
    cli(*ENJOY, "--video", "plain.gif")
    cli(*ENJOY, "--video", "attention.gif", "--attention")
    with Image.open("plain.gif") as plain, Image.open("attention.gif") as attention:
        assert plain.size == attention.size == (160, 210) and plain.n_frames > 1
        assert np.array(attention.convert("RGB"))[..., 0].sum() > np.array(plain.convert("RGB"))[..., 0].sum()
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(plain)) == 800  # 12 steps at 15 a second


def test_bad_input_is_named_and_writes_nothing(capsys):
    train("dqn/dcqn")
    assert "no attention over" in refused(capsys, *ENJOY, "--video", "out.gif", "--attention")
    assert "add --video" in refused(capsys, *ENJOY, "--attention")
    assert ".mp4 or .gif" in refused(capsys, *ENJOY, "--video", "out.avi")
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("readout", ["flatten", "attention"])
def test_the_map_finds_the_one_patch_that_every_query_prefers(readout):
    extractor = DTQNExtractor(images(4, 84, 84), heads=1, readout=readout)
    # Only a lit patch has a feature 0, which becomes its key; every query is the same.
    for parameter in (
        extractor.positions,
        *extractor.tokenizers[0].parameters(),
        *extractor.blocks[0].attention.parameters(),
    ):
        parameter.data.zero_()
    extractor.tokenizers[0].embed.weight.data[0] = 1
    qkv = extractor.blocks[0].attention.qkv
    qkv.bias.data[0], qkv.weight.data[64, 0] = 50, 1
    frames = th.zeros(1, 4, 84, 84)
    frames[..., 14:28, 56:70] = 1
    attention = AttentionMap(extractor)
    extractor(frames)
    assert attention.weights.sum() == pytest.approx(1) and attention.weights[1, 4] > 0.5
    heat = attention.heat(252, 168)
    assert np.abs(np.argwhere(heat > 0.9).mean(axis=0) - [21 * 3 - 0.5, 63 * 2 - 0.5]).max() < 0.5


def test_the_map_allows_for_padding_and_the_papers_crop():
    extractor = ConvDTQNExtractor(images(4, 84, 84))
    attention = AttentionMap(extractor)
    extractor(th.zeros(1, 4, 84, 84))
    attention.weights = np.zeros((5, 5), np.float32)
    attention.weights[2, 2] = 1  # stem cells 5 to 7, after one of padding: pixels 30 to 47
    heat = attention.heat(110, 84, centre_crop=True)
    assert np.argwhere(heat > 0.9).mean(axis=0).tolist() == [13 + 38.5, 38.5]
