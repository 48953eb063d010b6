"""Residual k-means, which gives each first experience its address."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import kmeans_plusplus

from memarch.text.genmem.addresses import Address
from memarch.text.genmem.settings import CodebookSettings
from memarch.text.genmem.tasks import Experience

Matrix = NDArray[np.float64]


class Codebook(NamedTuple):
    centroids: list[Matrix]
    """[codes, width] for each level."""
    addresses: list[Address]
    loss: float
    """The squared error of the reconstruction, as a mean over vectors and dimensions."""


class FirstBank:
    """Experiences that share an address are joined, each different text once."""

    def __init__(self, experiences: Sequence[Experience], addresses: Mapping[str, Address]) -> None:
        self.addresses = {name: tuple(address) for name, address in addresses.items()}
        texts: dict[Address, dict[str, None]] = {}
        for experience in experiences:
            texts.setdefault(self.addresses[experience.id], {})[experience.text] = None
        self.entries = {address: " ".join(own) for address, own in texts.items()}

    def entry(self, topic: str) -> str:
        return self.entries[self.addresses[topic]]

    def topics(self) -> dict[Address, set[str]]:
        topics: dict[Address, set[str]] = {address: set() for address in self.entries}
        for name, address in self.addresses.items():
            topics[address].add(name)
        return topics


def fit_codebook(vectors: Matrix, settings: CodebookSettings, weight: float, seed: int) -> Codebook:
    random, restarts = np.random.RandomState(seed), range(settings.restarts)
    residuals, found, codes = vectors, [], []
    for size in settings.levels:
        starts = (kmeans_plusplus(residuals, size, random_state=random)[0] for _ in restarts)
        fits = [lloyd(residuals, start, weight, settings.iterations) for start in starts]
        found.append(fits[np.argmin([distances(residuals, c, weight).min(1).sum() for c in fits])])
        codes.append(distances(residuals, found[-1], weight).argmin(1))
        residuals = residuals - found[-1][codes[-1]]
    return Codebook(
        found, list(map(tuple, np.stack(codes, 1).tolist())), np.mean(residuals**2).item()
    )


def lloyd(points: Matrix, start: Matrix, weight: float, iterations: int) -> Matrix:
    """scikit-learn's k-means takes no other distance. A centroid that loses its points stays."""
    centroids, before = start.copy(), None
    for _ in range(iterations):
        nearest = distances(points, centroids, weight).argmin(1)
        if before is not None and np.array_equal(nearest, before):
            break
        for code in np.unique(nearest):
            centroids[code] = points[nearest == code].mean(0)
        before = nearest
    return centroids


def distances(points: Matrix, centroids: Matrix, weight: float) -> Matrix:
    """(1 − w)‖r − c‖² + w(1 − cos(r, c)). At w = 0 it is Euclidean."""
    products = points @ centroids.T
    lengths = np.linalg.norm(points, axis=1)[:, None]
    others = np.linalg.norm(centroids, axis=1)
    # A point alone in its cluster leaves a zero residual, which has no direction.
    cosines = products / np.maximum(lengths * others, 1e-12)
    return (1 - weight) * (lengths**2 + others**2 - 2 * products) + weight * (1 - cosines)
