"""The stages in order: codebooks, alignment, mid-training, GRPO, held-out scores, the loop."""

import gc
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from memarch.files import write_atomically
from memarch.text.genmem import indexes
from memarch.text.genmem.addresses import AddressSpace
from memarch.text.genmem.bank import Bank, Edit
from memarch.text.genmem.codebook import FirstBank, fit_codebook
from memarch.text.genmem.encoders import open_embedder, open_reranker
from memarch.text.genmem.examples import Cases, Pools, alignment_pools, trace_pools
from memarch.text.genmem.grpo import Grpo, Judge
from memarch.text.genmem.inputs import Inputs
from memarch.text.genmem.loop import MemorySystem
from memarch.text.genmem.metrics import Event
from memarch.text.genmem.policy import PolicyModel
from memarch.text.genmem.roles import Writer, policy_writer
from memarch.text.genmem.search import AddressSearch
from memarch.text.genmem.stages import STAGES, Stage, run_stage
from memarch.text.genmem.training import Curves, Optimiser, fit


class Pipeline:
    first: FirstBank

    def __init__(self, inputs: Inputs, out: Path, report: Callable[[float], None]) -> None:
        """`report` is given the share of the stages that is done."""
        settings, self.out, self.report = inputs.settings, out, report
        self.settings, self.inputs, self.stream = settings, inputs, inputs.stream
        self.executor, self.writers = inputs.executor(), inputs.writers()
        self.embed = open_embedder(settings.encoder, inputs.device)
        self.rerank = open_reranker(name, inputs.device) if (name := settings.reranker) else None
        self.space = AddressSpace(tuple(settings.codebook.levels))
        self.stages: dict[str, Stage] = {}
        self.trained = cache(self._trained)

    def run(self) -> dict[str, Stage]:
        s, ids, stream = self.settings, self.inputs.identities, self.stream
        self._stage("codebook", self._codebook, stream.experiences, ids["encoder"], s.codebook)
        self.first = FirstBank(stream.experiences, self.stages["codebook"].result["addresses"])
        self._stage("align", self._align, stream.train, ids["policy"], s.policy, s.align)
        self._stage("mid", self._mid, s.mid)
        judging = ids["executor"], s.stream.match, replace(s.loop, candidates=0, doubt=0)
        self._stage("rl", self._rl, s.rl, *judging)
        self._stage("held_out", self._held_out, stream.probes[0], ids["reranker"], s.rerank, s.loop)
        self._stage("loop", self._loop, stream, ids, s.methods)
        return self.stages

    def _stage(self, name: str, make: Callable[[Path], Any], *inputs: Any) -> None:
        earlier = [stage.id for stage in self.stages.values()]
        shared = self.settings.seed, self.settings.threads, self.inputs.device
        self.stages[name] = run_stage(self.out, name, [*earlier, *shared, *inputs], make)
        gc.collect()  # a policy refers to itself through its hook, and is large
        self.report(len(self.stages) / len(STAGES))

    def _codebook(self, folder: Path) -> dict[str, Any]:
        s, experiences = self.settings.codebook, self.stream.experiences
        vectors = self.embed([experience.text for experience in experiences])
        fitted = partial(fit_codebook, vectors, s, seed=self.settings.seed)
        books = {weight: fitted(weight) for weight in (s.weight, 0.0)}
        levels = {f"level_{n}": c for n, c in enumerate(books[s.weight].centroids, 1)}
        save_file(levels, folder / "centroids.safetensors")
        found = zip(experiences, books[s.weight].addresses, strict=True)
        fits = [(weight, book.loss, len(set(book.addresses))) for weight, book in books.items()]
        return {"addresses": {experience.id: a for experience, a in found}, "fits": fits}

    def _align(self, folder: Path) -> Curves:
        policy = PolicyModel(self.settings.policy.name, self.space, self.inputs.device)
        return self._fit("align", policy, alignment_pools(policy, self.stream, self.first), folder)

    def _mid(self, folder: Path) -> Curves:
        policy, s = self._policy("align"), self.settings
        cases = Cases(self.stream, self.first, s.mid.wrong_entries, s.seed)
        return self._fit("mid", policy, trace_pools(policy, self.stream, cases), folder)

    def _fit(self, name: str, policy: PolicyModel, pools: Pools, folder: Path) -> Curves:
        optimiser = Optimiser(policy, self.settings.policy.token_lr_scale, name)
        curves = fit(policy, pools, getattr(self.settings, name), optimiser, self.settings.seed)
        policy.save(folder / "policy")
        return curves

    def _rl(self, folder: Path) -> Curves:
        s, policy, (search, rewriter) = self.settings, self._policy("mid"), self.trained("mid")
        checks = s.stream.match, s.rl.partial, s.loop.entry_characters
        judge = Judge(self.first.addresses, self.executor, rewriter, *checks)
        cases = Cases(self.stream, self.first, s.mid.wrong_entries, s.seed)
        optimiser = Optimiser(policy, s.policy.token_lr_scale, "rl")
        grpo = Grpo(policy, search.policy, judge, cases, s.rl, optimiser, s.loop.text_tokens)
        curves = grpo.train(self.stream.train, s.seed)
        policy.save(folder / "policy")
        return curves

    def _held_out(self, folder: Path) -> dict[str, list[dict[str, bool]]]:
        """Each stage's policy on the first bank, with the probes whose entry is in it."""
        probes = [task for task in self.stream.probes[0] if task.topic in self.first.addresses]
        queries, scores = [task.query for task in probes], {}
        with self._bank(Path(":memory:")) as bank:
            for name in ("align", "mid", "rl"):
                # Only the later two are kept loaded, for the loop.
                trained = self._trained(name) if name == "align" else self.trained(name)
                memory = self._memory("genmem", bank, *trained)
                scores[name] = list(map(memory.hits, probes, memory.ranked(queries, writing=False)))
        return scores

    def _loop(self, folder: Path) -> list[Event]:
        events = []
        for method in self.settings.methods:
            with self._bank(folder / f"{method}.sqlite") as bank:
                trained = self.trained("mid" if method == "no_rl" else "rl")
                events += self._memory(method, bank, *trained).run(self.stream)
        write_atomically(folder / "events.jsonl", "".join(f"{json.dumps(e)}\n" for e in events))
        return events

    def _memory(self, method: str, bank: Bank, search: AddressSearch, own: Writer) -> MemorySystem:
        s, writes = self.settings, method not in ("frozen_bank", "no_memory")
        # An ablation differs from genmem in one thing only.
        like = "genmem" if method in ("frozen_bank", "no_rl") else method
        return MemorySystem(
            name=method,
            bank=bank,
            topics=self.first.topics(),
            index=self._index(method, search),
            reranker=self.rerank if like in (*s.rerank, "reranked") else None,
            retriever=self.writers.get("retriever", own),
            evolver=self.writers.get("evolver", own) if writes else None,
            executor=self.executor,
            match=s.stream.match,
            settings=s.loop,
        )

    def _index(self, method: str, search: AddressSearch) -> indexes.Index | None:
        width, queries = self.settings.loop.candidates, defaultdict(list)
        for task in self.stream.train:
            queries[self.first.addresses[task.topic]].append(task.query)
        embedded = partial(indexes.ContentIndex, indexes.embedding_similarity(self.embed), width)
        others: dict[str, indexes.Index | None] = {
            "greedy": indexes.GeneratedIndex(search, 1),
            "tfidf": indexes.ContentIndex(indexes.tfidf_similarity, width),
            "embedding": embedded(),
            "frozen_keys": embedded(frozen_keys=True),
            "labelled_keys": embedded(frozen_keys=True, queries=queries),
            "no_memory": None,
        }
        return others.get(method, indexes.GeneratedIndex(search, width))

    def _bank(self, path: Path) -> Bank:
        bank = Bank(path, self.space.levels)
        bank.write_all({a: Edit("insert", text) for a, text in self.first.entries.items()})
        return bank

    def _policy(self, stage: str) -> PolicyModel:
        return PolicyModel(self.stages[stage].folder / "policy", self.space, self.inputs.device)

    def _trained(self, stage: str) -> tuple[AddressSearch, Writer]:
        policy = self._policy(stage)
        return AddressSearch(policy), policy_writer(policy, self.settings.loop.text_tokens)
