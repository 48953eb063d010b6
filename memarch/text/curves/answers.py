"""Each policy's answers to one episode. They are stored as they come, so a run can resume."""

import contextlib
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import torch

from memarch.digests import digest, fingerprint
from memarch.errors import UsageError, first_line
from memarch.files import reusable, write_atomically
from memarch.text.curves.caches import Reader, cache_bytes, cache_dtype
from memarch.text.curves.eviction import Eviction, evicting, make_press, why_unsupported
from memarch.text.curves.prompts import TokenPrompt, choose
from memarch.text.curves.settings import FULL, Policy
from memarch.text.local import LocalModel
from memarch.units import format_bytes

HERE = Path(__file__).parent
SOURCES = [HERE / f"{name}.py" for name in ("answers", "caches", "eviction", "prompts", "../local")]


@dataclass(frozen=True)
class Answers:
    status: str = "ok"
    reason: str = ""
    places: list[str] = field(default_factory=list)
    bytes: int = 0
    """Of the cache that answered."""
    full_bytes: int = 0
    """Of the cache before eviction."""
    dtype: str = ""
    seconds: float = 0.0
    """With an equal share of reading the context."""


class Answerer:
    def __init__(self, model: LocalModel, folder: Path) -> None:
        self.model, self.folder = model, folder
        self._libraries = [version(name) for name in ("torch", "transformers", "kvpress")]

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.model)

    def stored(self, prompt: TokenPrompt) -> dict[str, Answers]:
        path = self._path(prompt)
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
            entries = json.loads(path.read_bytes()) if reusable(path) else {}
            return {key: Answers(**entry) for key, entry in entries.items()}
        return {}  # a damaged file is computed again

    def answers(
        self, prompt: TokenPrompt, policy: Policy, companions: Sequence[Policy] = ()
    ) -> Answers:
        """If the context has to be read, the companions' answers are stored from that reading."""
        known = self.stored(prompt)
        if policy.key not in known:
            missing = [*{p.key: p for p in (policy, *companions) if p.key not in known}.values()]
            started, reader = time.perf_counter(), self.reader
            try:
                found = self._compute(reader, prompt, missing)
            except UsageError:
                raise
            except Exception as error:
                found = {each.key: Answers("failed", first_line(error)) for each in missing}
            share = (time.perf_counter() - started) / len(missing)
            known |= {key: replace(answers, seconds=share) for key, answers in found.items()}
            # What failed is tried again by the next run.
            entries = {key: asdict(a) for key, a in known.items() if a.status != "failed"}
            write_atomically(self._path(prompt), json.dumps(entries))
        return known[policy.key]

    def _compute(
        self, reader: Reader, prompt: TokenPrompt, policies: list[Policy]
    ) -> dict[str, Answers]:
        tokens = len(prompt.context)
        if tokens <= self.model.rope_switch < prompt.length:
            reason = "longrope changes its frequencies within the question, which voids the cache"
            return {policy.key: Answers("not_applicable", reason) for policy in policies}
        plans = {policy.key: self._plan(policy, tokens) for policy in policies}
        found = {key: plan for key, plan in plans.items() if isinstance(plan, Answers)}
        if len(found) == len(policies):
            return found
        evictions = {key: plan for key, plan in plans.items() if isinstance(plan, Eviction)}
        with evicting(reader.network, evictions, seed=int(digest(prompt.context, length=8), 16)):
            full = reader.read(prompt.context)
        chosen: dict[int, list[str]] = {}
        for policy in (policy for policy in policies if policy.key not in found):
            eviction = evictions.get(policy.key)
            cache = eviction.cache if eviction else full
            held = cache_bytes(cache)
            if eviction and eviction.error:
                found[policy.key] = Answers("failed", first_line(eviction.error))
            elif policy.budget is not None and held > policy.budget:
                found[policy.key] = Answers("infeasible", f"the cache takes {format_bytes(held)}")
            else:
                if id(cache) not in chosen:
                    chosen[id(cache)] = choose(prompt, partial(reader.next_logits, cache, tokens))
                sizes = held, cache_bytes(full), cache_dtype(cache)
                found[policy.key] = Answers("ok", "", chosen[id(cache)], *sizes)
        return found

    def _plan(self, policy: Policy, tokens: int) -> Eviction | Answers | None:
        """What to evict, or why there will be no answers. None keeps the whole cache."""
        if policy.name == FULL:
            return None
        if reason := why_unsupported(self.model):
            return Answers("not_applicable", reason)
        kept = tokens if policy.budget is None else policy.budget // self._token_bytes
        if kept >= tokens:
            return None
        press = make_press(policy)
        # One more than the tokens that a policy never evicts, among which it could only tie.
        least = 1 + getattr(press, "n_sink", 0) + getattr(press, "window_size", 0)
        if kept < least:
            needed = format_bytes(least * self._token_bytes)
            return Answers("infeasible", f"it keeps at least {least} tokens, which take {needed}")
        return Eviction(press, kept)

    @cached_property
    def _token_bytes(self) -> int:
        return cache_bytes(self.reader.read([0]))

    def _path(self, prompt: TokenPrompt) -> Path:
        computer = [self.model.identity, self.model.device.type, torch.get_num_threads()]
        name = digest(computer, fingerprint(*SOURCES), self._libraries, vars(prompt))
        return self.folder / f"{name}.json"
