"""Each policy's answers to one episode. They are stored as they come, so a run can resume."""

import contextlib
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from memarch.digests import digest, fingerprint
from memarch.errors import UsageError, first_line
from memarch.files import reusable, write_atomically
from memarch.text.curves.caches import Reader, cache_bytes, cache_dtype
from memarch.text.curves.eviction import Eviction, evicting, least_kept, make_press, why_unsupported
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
        self._presses: dict[str, Any] = {}

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.model)

    def press(self, policy: Policy) -> Any:
        if policy.key not in self._presses:
            self._presses[policy.key] = make_press(policy)
        return self._presses[policy.key]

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
        found |= {
            k: Answers("failed", first_line(e.error)) for k, e in evictions.items() if e.error
        }
        chosen: dict[int, list[str]] = {}
        for policy in (policy for policy in policies if policy.key not in found):
            cache = evictions[policy.key].cache if policy.key in evictions else full
            held = cache_bytes(cache)
            if policy.budget is not None and held > policy.budget:
                found[policy.key] = Answers("infeasible", f"the cache takes {format_bytes(held)}")
                continue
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
        if kept < (least := least_kept(self.press(policy))):
            needed = format_bytes(least * self._token_bytes)
            return Answers("infeasible", f"it keeps at least {least} tokens, which take {needed}")
        return Eviction(self.press(policy), kept)

    @cached_property
    def _token_bytes(self) -> int:
        return cache_bytes(self.reader.read([0]))

    @cached_property
    def _identity(self) -> list[Any]:
        libraries = [version(name) for name in ("torch", "transformers", "kvpress")]
        return [self.model.identity, self.model.device.type, fingerprint(*SOURCES), libraries]

    def _path(self, prompt: TokenPrompt) -> Path:
        name = digest(self._identity, torch.get_num_threads(), vars(prompt))
        return self.folder / f"{name}.json"
