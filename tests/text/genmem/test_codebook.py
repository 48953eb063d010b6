from itertools import product

import numpy as np
import pytest
from scipy.spatial.distance import cdist

pytest.importorskip("sklearn")

from sklearn.cluster import KMeans

from memarch.text.genmem import Experience
from memarch.text.genmem.addresses import AddressSpace, shared_levels
from memarch.text.genmem.codebook import FirstBank, distances, fit_codebook, lloyd
from memarch.text.genmem.settings import CodebookSettings

POINTS = np.random.default_rng(0).normal(size=(200, 6))


def test_the_default_has_80_tokens_and_49152_addresses():
    space = AddressSpace(tuple(CodebookSettings().levels))
    assert len(set(space.tokens)) == len(space.tokens) == 80
    spelt = {space.spell(address) for address in product(*map(range, space.levels))}
    assert len(spelt) == space.capacity == 49_152
    assert space.spell((3, 8, 4, 2)) == "<SID_L1_3><SID_L2_8><SID_L3_4><SID_L4_2>"


def test_valid_codes_lead_only_to_occupied_or_to_free_addresses():
    space, held = AddressSpace((2, 2, 2)), {(0, 0, 0), (0, 0, 1), (1, 1, 0)}

    def reachable(allowed):
        found = [()]
        for _ in space.levels:
            assert all(map(allowed, found)), "a dead end"
            found = [(*prefix, code) for prefix in found for code in allowed(prefix)]
        return set(found)

    assert reachable(space.occupied(held)) == held
    assert reachable(space.free(held)) == set(product(range(2), repeat=3)) - held


def test_a_match_below_a_mismatch_is_no_shared_level():
    assert shared_levels((1, 2, 3, 4), (1, 9, 3, 4)) == 1


@pytest.mark.parametrize("weight", [0, 0.5, 1])
def test_the_distance_equals_scipys(weight):
    a, b = POINTS[:20], POINTS[20:25]
    expected = (1 - weight) * cdist(a, b, "sqeuclidean") + weight * cdist(a, b, "cosine")
    np.testing.assert_allclose(distances(a, b, weight), expected)


def test_euclidean_kmeans_equals_scikit_learns():
    theirs = KMeans(5, init=POINTS[:5], n_init=1, tol=0).fit(POINTS).cluster_centers_
    np.testing.assert_allclose(lloyd(POINTS, POINTS[:5], 0, 300), theirs)


def test_the_cosine_can_change_a_code():
    centroids, point = np.array([[0.1, 0.1], [0.8, 0.0]]), np.array([[0.3, 0.0]])
    assert [distances(point, centroids, weight).argmin() for weight in (0, 0.5)] == [0, 1]


@pytest.mark.parametrize("weight", [0, 0.5])
def test_planted_levels_are_recovered(weight):
    coarse, fine = 10 * np.eye(8)[:4], np.eye(8)[4:7]
    planted = list(product(range(4), range(3)))
    vectors = np.array([coarse[a] + fine[b] for a, b in planted])
    book = fit_codebook(vectors, CodebookSettings([4, 3]), weight, seed=0)
    found = book.addresses
    for level in (0, 1):
        renamed = {(a[level], b[level]) for a, b in zip(planted, found, strict=True)}
        assert len(renamed) == len({code for _, code in renamed}) == (4, 3)[level]
    assert book.loss == pytest.approx(0, abs=1e-20)
    # One level leaves each vector's distance from the mean of three unit axes.
    assert fit_codebook(vectors, CodebookSettings([4]), weight, 0).loss == pytest.approx(2 / 3 / 8)


def test_equal_vectors_share_an_address_and_are_consolidated():
    vectors = POINTS[[0, 0, 0, 1]]
    found = fit_codebook(vectors, CodebookSettings([3, 2]), 0.5, seed=0).addresses
    experiences = [Experience(*pair) for pair in zip("abcd", ["X.", "Y.", "X.", "Z."], strict=True)]
    bank = FirstBank(experiences, dict(zip("abcd", found, strict=True)))
    assert bank.entries == {found[0]: "X. Y.", found[3]: "Z."}
    assert bank.topics() == {found[0]: {"a", "b", "c"}, found[3]: {"d"}}
