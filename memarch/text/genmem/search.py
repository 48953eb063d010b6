"""Generating addresses, with every step limited to the codes that lead to a valid one."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import torch

from memarch.text.genmem.addresses import Address, Allowed
from memarch.text.genmem.batching import in_batches, remembered
from memarch.text.genmem.policy import Branch, PolicyModel, Tokens

Beam = dict[Address, float]
"""Addresses, or prefixes, with their log-probabilities."""
BATCH = 16


class AddressSearch:
    """It remembers logits, so it is good only while the policy's weights stay as they are."""

    def __init__(self, policy: PolicyModel) -> None:
        self.policy, self.depth = policy, len(policy.space.levels)
        self._reader = lru_cache(maxsize=1)(policy.reader)
        self._logits: dict[Branch, list[float]] = {}
        self.certainty = remembered(self._certainty, BATCH)

    def beams(self, prompts: Sequence[str], allowed: Allowed, width: int) -> list[Beam]:
        """For each prompt, the likeliest addresses first. Width 1 is greedy."""
        encoded = [self.policy.encode(prompt, self.depth) for prompt in prompts]
        found: dict[Tokens, Beam] = {tokens: {(): 0.0} for tokens in encoded}
        for _, alike in groupby(sorted(found, key=len), key=len):
            for batch in in_batches(list(alike), BATCH):
                for _ in range(self.depth):
                    self._read([(p, prefix) for p in batch for prefix in found[p]], allowed)
                    for prompt in batch:
                        grown = [
                            (longer, score + step)
                            for prefix, score in found[prompt].items()
                            for longer, step in self._options(prompt, prefix, allowed).items()
                        ]
                        found[prompt] = dict(sorted(grown, key=lambda item: -item[1])[:width])
        return [found[tokens] for tokens in encoded]

    def sample(self, prompt: str, allowed: Allowed, count: int) -> list[Address]:
        tokens = self.policy.encode(prompt, self.depth)
        drawn: list[Address] = [()] * count
        for _ in range(self.depth):
            self._read([(tokens, prefix) for prefix in dict.fromkeys(drawn)], allowed)
            drawn = [_draw(self._options(tokens, prefix, allowed)) for prefix in drawn]
        return drawn

    @torch.no_grad()
    def _certainty(self, pairs: list[tuple[str, Address]]) -> list[float]:
        """Each address's log-probability among all, where a search has only the occupied ones."""
        segments = [
            self.policy.address_segment(*pair, self.policy.space.anywhere) for pair in pairs
        ]
        return [tokens.sum().item() for tokens in self.policy.log_probs(segments)]

    def _read(self, branches: list[Branch], allowed: Allowed) -> None:
        # A code with no rival is certain, which saves most passes in a sparse bank.
        if needed := [b for b in branches if len(allowed(b[1])) > 1 and b not in self._logits]:
            reader = self._reader(tuple(dict.fromkeys(prompt for prompt, _ in branches)))
            self._logits.update(zip(needed, reader(needed).tolist(), strict=True))

    def _options(self, prompt: Tokens, prefix: Address, allowed: Allowed) -> Beam:
        """Each allowed code's log-probability among the allowed ones."""
        codes = allowed(prefix)
        logits = [self._logits[prompt, prefix][c] if len(codes) > 1 else 0.0 for c in codes]
        scores = torch.tensor(logits).log_softmax(0).tolist()
        return {(*prefix, code): score for code, score in zip(codes, scores, strict=True)}


def _draw(options: Beam) -> Address:
    return list(options)[int(torch.multinomial(torch.tensor(list(options.values())).exp(), 1))]
