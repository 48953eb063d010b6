import math

import numpy as np
import pytest
from scipy import stats

from benchmarks.interval_coverage import cell_errors, coverage
from memarch.results.statistics import (
    bits_per_fact,
    cell_p_values,
    discoveries,
    halving_point,
    over_problems,
    over_seeds,
    paired_difference,
    paired_over_problems,
    seeds_disagree,
    share_interval,
    unpaired_difference,
    verdict,
)


def test_the_interval_over_seeds_is_students():
    values = [0.61, 0.66, 0.64, 0.7]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert over_seeds(values) == pytest.approx((np.mean(values), *expected))
    assert over_seeds([0.1, 0.9]) == (0.5, 0, 1)
    assert over_seeds([0.4]) == (0.4, None, None)


@pytest.mark.parametrize("effect", ["no seed variance", "seeds vary by 0.03"])
@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_intervals_cover_about_95_percent(seeds, effect):
    trials = 700
    three_errors = 3 * math.sqrt(0.95 * 0.05 / trials)
    shares = coverage(seeds, effect, trials, episodes=32)
    assert shares == pytest.approx((0.95, 0.95), abs=three_errors)


def test_one_seed_gives_the_interval_over_its_episodes():
    differences = np.random.default_rng(1).normal(0.02, 0.1, (1, 128))
    expected = stats.ttest_1samp(differences[0], 0).confidence_interval()
    assert paired_difference(differences)[1:] == pytest.approx(tuple(expected), abs=0.001)


def test_seeds_that_tie_by_luck_give_no_verdict():
    differences = np.zeros((2, 128))
    assert paired_difference(differences) == (0, 0, 0)
    differences[0, 3] = differences[1, 9] = 1 / 32
    mean, low, high = paired_difference(differences)
    assert low < 0 < mean < high


def test_cells_get_paired_t_tests_and_benjamini_and_hochbergs_rule():
    random = np.random.default_rng(0)
    second = random.uniform(0.2, 0.4, (4, 60))
    first = second + random.normal(np.linspace(0, 0.2, 60), 0.04, (4, 60))
    p_values = cell_p_values(first, second, np.full(60, 10**9))
    assert p_values == pytest.approx(stats.ttest_rel(first, second).pvalue)
    expected = stats.false_discovery_control(p_values) <= 0.05
    assert list(discoveries(p_values)) == list(expected)
    assert 0 < expected.sum() < (p_values < 0.05).sum()


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_equal_layers_seldom_differ_in_any_cell(seeds):
    assert cell_errors(seeds, gap=0, trials=300)[0] <= 0.05


def test_seeds_disagree_only_beyond_sampling_noise():
    assert seeds_disagree([0.5, 0.65], queries=4096)
    assert not seeds_disagree([0.5, 0.65], queries=64)
    assert not seeds_disagree([0.5, 0.54], queries=10**9)


def test_halving_is_measured_from_chance():
    assert halving_point([(0, 1.0), (8, 0.6), (24, 0.3)], chance=0.2) == pytest.approx(8)
    assert halving_point([(0, 1.0), (3, 1.0), (15, 0.0)], chance=0) == pytest.approx(7)
    assert halving_point([(0, 1.0), (8, 0.51)], chance=0) == math.inf


@pytest.mark.parametrize("accuracy", [1 / 64, 0.3, 1.0])
def test_bits_are_the_mutual_information_of_a_symmetric_channel(accuracy):
    answers = [accuracy, *[(1 - accuracy) / 63] * 63]
    assert bits_per_fact(accuracy, 1 / 64) == pytest.approx(6 - stats.entropy(answers, base=2))
    assert bits_per_fact(0.0, 1 / 64) == 0


def test_the_interval_of_right_or_wrong_scores_is_the_binomials():
    # Resampling 9 ones among 20 is exactly binomial.
    low, high = stats.binom.ppf([0.025, 0.975], 20, 0.45) / 20
    assert over_problems([1] * 9 + [0] * 11) == (0.45, low, high)
    assert over_problems([0.5]) == (0.5, None, None)


def test_pairing_removes_what_the_problems_share():
    base = [0.0, 0.9] * 10
    gain = paired_over_problems([score + 0.1 for score in base], base)
    assert (gain, verdict(gain, 20)) == ((0.1, 0.1, 0.1), "above zero")
    assert verdict(gain, 9) == "too few problems"
    assert verdict(paired_over_problems([0.1 + 0.2] * 20, [0.3] * 20), 20) == "includes zero"
    assert verdict(paired_over_problems(base, [1.0] * 20), 20) == "below zero"


def test_the_interval_of_a_share_is_wilsons():
    z = 1.959964**2
    assert share_interval([False] * 10) == pytest.approx((0, 0, z / (10 + z)))


def test_one_seed_with_other_episodes_compares_independent_samples():
    first, second = np.array([0.0, 1.0] * 8), np.array([0.0, 0.5] * 4)
    half = stats.t.ppf(0.975, 7) * math.hypot(stats.sem(first), stats.sem(second))
    assert unpaired_difference(first, second) == pytest.approx((0.25, 0.25 - half, 0.25 + half))
