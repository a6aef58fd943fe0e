import numpy as np
import pytest
from scipy import stats

from lens_arith import intervals


@pytest.mark.parametrize("hits", [0, 7, 50])
def test_shares_get_wilsons_interval(hits):
    expected = stats.binomtest(hits, 50).proportion_ci(method="wilson")
    assert intervals.mean(np.arange(50) < hits)[1:] == pytest.approx(expected)


def test_paired_effects_get_students_interval():
    before, noise = np.random.default_rng(0).normal(size=(2, 30))
    expected = stats.ttest_rel(before + noise, before).confidence_interval()
    assert intervals.paired(before + noise, before)[1:] == pytest.approx(expected)


def test_no_change_in_a_small_sample_is_not_certainty():
    effect = intervals.paired(np.ones(20), np.ones(20))
    assert effect.low < -0.05 and effect.value == 0


def _difference(rng):
    def effect(loss):
        before = (rng.random(100) < 0.9).astype(float)
        return intervals.paired(before * (rng.random(100) > loss), before)

    return intervals.difference(effect(0.3), effect(0.1)), -0.18


def _ratio(rng):
    bottom = rng.normal(4, 2, 60)
    return intervals.ratio(0.5 * bottom + rng.normal(size=60), bottom), 0.5


def _clustered(rng):
    return intervals.clustered_share(rng.binomial(12, rng.beta(2, 0.5, 80)), np.full(80, 12)), 0.8


@pytest.mark.parametrize("draw", [_difference, _ratio, _clustered])
def test_intervals_cover_the_truth_95_times_in_100(draw):
    rng = np.random.default_rng(0)
    covered = [
        estimate.low <= truth <= estimate.high
        for estimate, truth in (draw(rng) for _ in range(1500))
    ]
    assert 0.93 < np.mean(covered) < 0.975
