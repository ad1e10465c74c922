import numpy as np
import pytest
from scipy import stats

from sb3_dtqn.evaluation.benchmarks import ATARI_5, ATARI_100K, BENCHMARKS, atari_5_score
from sb3_dtqn.evaluation.published import human_normalised, published
from sb3_dtqn.evaluation.statistics import (
    balanced_iqm,
    bootstrap,
    iqm_lead,
    mean_band,
    performance_profile,
    probability_of_improvement,
    standard_error,
)


def interquartile_mean(scores):
    return bootstrap(scores, balanced_iqm)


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


def test_standard_error():
    assert standard_error([1, 3, 8]) == pytest.approx((13 / 3) ** 0.5)  # the variance is (9 + 1 + 16) / 2
    assert standard_error([1]) is None


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 3), (2, 5), (26, 3)])
def test_with_equal_seeds_the_balanced_iqm_is_the_usual_one(shape):
    scores = np.random.normal(size=shape)
    assert balanced_iqm(scores) == pytest.approx(stats.trim_mean(scores.ravel(), 0.25))


def test_a_game_with_more_seeds_counts_no_more():
    assert balanced_iqm([[0, 2], [10, 10, 10, 12, 12, 12]]) == pytest.approx((2 + 10) / 2)


def test_the_lead_of_three_seeds_is_welchs():
    first, second = [10, 14, 21], [3, 4, 8]
    assert iqm_lead([first], [second]) == pytest.approx(
        (10, *stats.ttest_ind(first, second, equal_var=False).confidence_interval()), abs=0.3
    )
    assert iqm_lead([first], [second[:2]]) is None


def test_a_band_of_three_seeds_is_about_their_range():
    mean, low, high = mean_band([np.array([[0, 5], [3, 5], [9, 5]])])
    np.testing.assert_allclose([mean, low, high], [[4, 5], [0, 5], [9, 5]])


def test_a_profile_counts_each_game_alike():
    share, low, high = performance_profile([[1, 2, 3, 4], [3]], np.array([0, 2, 3, 4]))
    assert share.tolist() == [1, (2 / 4 + 1) / 2, (1 / 4 + 0) / 2, 0]
    assert low[1] < share[1] < high[1] and (low[0], high[3]) == (1, 0)


def test_the_atari_5_score():
    # 9%, 99%, 999%, below random and 9% give logarithms of 1, 2, 3, 0 and 1. Their weighted sum is
    # 0.38198 + 0.13582 + 0.93240 + 0.08049 = 1.53069, and 10 to that power is 33.938.
    assert ATARI_5.games == ["BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert"]
    assert atari_5_score([[0.09], [0.98, 1.0], [9.99], [-3, 1], [0.09]]) == pytest.approx(32.938, abs=1e-3)


def test_rainbows_atari_5_score_follows_from_its_raw_scores():
    raw = zip(ATARI_5.games, (62010, -0.3, 13136, 108528.6, 33817.5), strict=True)
    (rainbow,) = (row for row in ATARI_5.published() if row["player"] == "Rainbow")
    assert round(atari_5_score([[human_normalised(game, score)] for game, score in raw]), 1) == rainbow["score"]


def test_every_game_of_a_benchmark_can_be_normalised():
    assert len(set(ATARI_100K.games)) == 26
    for game in (game for benchmark in BENCHMARKS for game in benchmark.games):
        assert published(f"ALE/{game}-v5")["human"] > published(f"{game}NoFrameskip-v4")["random"]
