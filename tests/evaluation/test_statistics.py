import pytest

from sb3_dtqn.evaluation.published import human_normalised, published
from sb3_dtqn.evaluation.statistics import interquartile_mean, probability_of_improvement


def test_interquartile_mean_drops_a_quarter_from_each_end():
    assert interquartile_mean([[-100, 1, 2, 3], [4, 8, 9, 1000]]).value == (2 + 3 + 4 + 8) / 4


def test_the_interval_of_three_seeds():
    # Each extreme is drawn three times over with probability 1/27, which is above 2.5%.
    assert interquartile_mean([[0, 3, 9]]) == (4, 0, 9)


def test_seeds_are_resampled_within_their_game():
    assert interquartile_mean([[0] * 4, [10] * 4]) == (5, 5, 5)


def test_probability_of_improvement():
    # Game 1: of nine pairs, 3 > 2 is won and (2, 2), (3, 3) are tied. Game 2: all twelve are won.
    first, second = [[1, 2, 3], [7, 8, 9]], [[2, 3, 4], [0, 0, 0, 0]]
    estimate = probability_of_improvement(first, second)
    assert estimate.value == pytest.approx((2 / 9 + 1) / 2)
    assert 0.5 <= estimate.low < estimate.value < estimate.high < 1
    assert probability_of_improvement(second, first).value == pytest.approx(1 - estimate.value)


def test_too_few_seeds_on_any_game_withholds():
    assert interquartile_mean([[1, 2, 3], [1, 2]]) is None
    assert probability_of_improvement([[1, 2, 3]], [[1, 2]]) is None


def test_published_scores():
    assert published("ALE/SpaceInvaders-v5") == published("SpaceInvadersNoFrameskip-v4")
    assert published("SpaceInvadersNoFrameskip-v4")["paper_dtqn"] == 285
    assert human_normalised("BreakoutNoFrameskip-v4", 16.1) == pytest.approx(0.5)
    assert published("CartPole-v1") == {}
