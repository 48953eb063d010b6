from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor, nn

from memarch import init, ops
from memarch.errors import require_at_least
from memarch.layers.base import require_count
from memarch.layers.card import Card
from memarch.layers.heads import HeadProjection
from memarch.layers.recurrent.block import OPEN_GATES, PROTOCOL_CONVOLUTION, MatrixMemory, Tokens
from memarch.layers.recurrent.writes import Write, beta_limit, through_writes
from memarch.layers.tensors import unit, widened


class MoM(MatrixMemory):
    """o = Σ_m π_m S_mᵀ q over a token's `top` memories, and over a shared one with π = 1.

    Only those memories take a gated delta step, each with its own k, v, β and decay. The cores
    see the memories as further heads, the shared one last.
    """

    card = Card(
        family="more capacity",
        paper="MoM: Linear Sequence Modeling with Mixture-of-Memories, arXiv 2502.13685",
        size="head width",
        state="(memories + 1) · heads · size²",
        trust="outside_code",
        oracle="FLA naive_recurrent_gated_delta_rule, on the tokens that FLA's MoM layer routes to "
        "each memory",
        departures=(
            PROTOCOL_CONVOLUTION,
            OPEN_GATES,
            "A token passes through the memories it does not choose with β = 0 and no decay. The "
            "result is the same, but the write's FLOPs count every memory.",
            "The balance loss is taken for each layer, not pooled over layers.",
            "Every memory's key starts equal to the query. With `top=1`, π is always 1, so only "
            "the balance loss trains the router.",
        ),
        cost="It projects and updates five states, and gathers the chosen rows for each query.",
        shapes=({"memories": 2, "top": 1}, {"memories": 8}),
    )

    def __init__(
        self,
        d_model: int,
        size: int = 32,
        heads: int = 1,
        memories: int = 4,
        top: int = 2,
        balance: float = 0.01,
        negative_eigenvalues: bool = False,
    ) -> None:
        super().__init__(d_model, size, heads, gated_output=True)
        require_count(1, top=top)
        require_count(top, memories=memories)
        require_at_least(0, balance=balance)
        self.memories, self.top, self.balance = memories, top, balance
        matrices = (memories + 1) * heads
        self.router = nn.Linear(d_model, memories, bias=False)
        self.key, self.value = (HeadProjection(d_model, matrices, size) for _ in range(2))
        self.most_beta = beta_limit(negative_eigenvalues)
        self.strength = nn.Linear(d_model, matrices, bias=False)
        self.decay = init.DecayGate(d_model, matrices)
        self.key.weight.data = self.query.weight.data.repeat(memories + 1, 1)

    def rule(self, x: Tensor) -> Write:
        chosen, weights = self._route(x)
        routed = self._by_matrix(chosen, torch.ones_like(weights))
        beta = routed * self.most_beta * self.strength(x).sigmoid()
        return Write(unit(self.key(x)), self.value(x), g=routed * self.decay(x), beta=beta)

    def queries(self, x: Tensor, writes: Sequence[Write]) -> Tensor:
        q = unit(self.query(x)).repeat(1, 1, self.memories + 1, 1)
        return self._by_matrix(*self._route(x))[..., None] * q

    def advance(self, tokens: Tokens, state: Tensor | None) -> tuple[Any, Tensor]:
        o, state = super().advance(tokens, state)
        return None if o is None else self._summed(o), state

    def peek(self, tokens: Tokens, state: Tensor | None) -> Tensor:
        q, own = through_writes(tokens.q, tokens.writes)
        own = self._summed(own) * self.scale
        return own if state is None else own + self.recall(tokens._replace(q=q), state)

    def recall(self, tokens: Tokens, state: Tensor) -> Tensor:
        """A weighted sum of the chosen memories' rows: the others are not read."""
        chosen, _ = self._route(tokens.x)
        rows = chosen[..., None] * self.size + torch.arange(self.size, device=chosen.device)
        rows = rows.flatten(2)[:, :, None].expand(-1, -1, self.heads, -1)
        q = rearrange(tokens.q, "b t (m h) k -> b t h (m k)", h=self.heads)
        table = rearrange(widened(state), "b (m h) k v -> b (m k) h v", h=self.heads)
        return ops.topk_gather(table, rows, q.gather(3, rows) * self.scale, backend=self.backend)

    def auxiliary_loss(self, x: Tensor) -> Tensor:
        """balance · M Σ_m F_m P_m: F_m is the share of tokens that choose m, P_m its mean p_m."""
        p = self.router(x.flatten(0, 1)).softmax(-1)
        chosen = p.topk(self.top).indices[..., None] == torch.arange(self.memories, device=p.device)
        share = chosen.sum((0, 1)) / len(p)
        return self.balance * self.memories * (share * p.mean(0)).sum()

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The memories that each token uses, and their weights π."""
        logits, chosen = widened(self.router(x)).topk(self.top)
        chosen = F.pad(chosen, (0, 1), value=self.memories)
        return chosen, F.pad(logits.softmax(-1), (0, 1), value=1.0)

    def _by_matrix(self, chosen: Tensor, weights: Tensor) -> Tensor:
        dense = weights.new_zeros(*chosen.shape[:2], self.memories + 1).scatter(2, chosen, weights)
        return dense.repeat_interleave(self.heads, 2)

    def _summed(self, o: Tensor) -> Tensor:
        return reduce(o, "b t (m h) v -> b t h v", "sum", h=self.heads)
