"""A sense of order for stores of entries, which holds at any length of stream.

A bias on age cannot give it: one steep enough to part two neighbours hides every older entry.
"""

from torch import Tensor, nn

from memarch.layers.tensors import widened

FIRST_RATE = 4.0
PACE = 4.0  # the rate has an order of magnitude to cross in a short training


class Recency(nn.Module):
    """An entry's logit falls by a learned rate times the attention that newer entries get.

    So age is counted in matching entries, as in CoPE (arXiv 2405.18719), and not in tokens.
    """

    def __init__(self, heads: int, like: Tensor) -> None:
        super().__init__()
        self.growth = nn.Parameter(like.new_zeros(heads))

    @property
    def rate(self) -> Tensor:
        # It never sinks below its start, or the first rungs, where order is useless, would undo it.
        growth = widened(self.growth)
        return FIRST_RATE * (PACE * growth.where(growth >= 0, -growth)).exp()


def rate_of(recency: Recency | None, q: Tensor) -> Tensor | None:
    """One for each head of these queries, which may come in groups."""
    if recency is None:
        return None
    group = q.shape[2] // recency.growth.shape[0]
    return recency.rate if group == 1 else recency.rate.repeat_interleave(group)


def shares(logits: Tensor, recency: Recency | None, places: Tensor | None = None) -> Tensor:
    """Softmax over `[..., heads, entries]`: oldest first, or else in the order of `places`."""
    plain = logits.softmax(-1)
    if recency is None:
        return plain
    if places is None:
        newer = 1 - widened(plain).cumsum(-1)
    else:
        follows = (places[..., None] < places[..., None, :]).to(plain.dtype)  # `where` is slower
        newer = (follows * plain[..., None, :]).sum(-1)
    return (logits - recency.rate[:, None] * newer).softmax(-1).to(plain.dtype)
