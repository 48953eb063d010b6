"""What a plain sum of outer products recalls, in theory."""

import numpy as np
from scipy.optimize import brentq
from scipy.stats import norm


def outer_product_recall(facts: float, width: int, values: int = 64) -> float:
    """Of Σ k vᵀ, with random unit keys and evenly spread codes for the values, both `width` wide.

    The right code scores 1, and each other one its overlap with it. Every other fact adds noise.
    """
    spanned = min(width, values)
    noise = (facts - 1) / (width * spanned)
    overlap = (values - spanned) / (spanned * (values - 1))
    z = np.linspace(-6, 6, 601)
    beats_one = norm.cdf((1 + z * noise**0.5) / (noise + overlap) ** 0.5)
    return float(np.average(beats_one ** (values - 1), weights=norm.pdf(z)))


def outer_product_capacity(width: int, values: int = 64) -> float:
    half = (1 + 1 / values) / 2
    return float(brentq(lambda n: outer_product_recall(n, width, values) - half, 2, 2**20))
