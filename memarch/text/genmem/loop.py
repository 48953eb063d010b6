"""The online loop: read, answer, score, and only then write. Models and codebooks stay fixed."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memarch.text.genmem import prompts
from memarch.text.genmem.addresses import Address
from memarch.text.genmem.bank import Bank
from memarch.text.genmem.encoders import Reranker
from memarch.text.genmem.indexes import Index
from memarch.text.genmem.metrics import Event, edit_distance, retrieval_scores
from memarch.text.genmem.roles import Executor, Writer, rewrites, screened
from memarch.text.genmem.settings import LoopSettings
from memarch.text.genmem.tasks import Stream, Task, is_right, observe, outdates

CALIBRATION_TASKS = 128

log = logging.getLogger(__name__)


class Proposal(NamedTuple):
    """The evolver's reply, with the entry that it was shown and the cue that found it."""

    cue: str
    address: Address | None
    entry: str | None
    reply: str | None


@dataclass
class MemorySystem:
    name: str
    bank: Bank
    topics: dict[Address, set[str]]
    """Which topics each entry was written for. Only the metrics read it."""
    index: Index | None
    """None never reads."""
    reranker: Reranker | None
    retriever: Writer
    evolver: Writer | None
    """None never writes."""
    executor: Executor
    match: str
    settings: LoopSettings
    floor: float = -math.inf
    """A write's lookup that is less confident than this returns no entry."""

    def run(self, stream: Stream) -> list[Event]:
        self._calibrate(stream.train)
        events = self._probe(stream.probes[0], block=0)
        for block, tasks in enumerate(stream.blocks, 1):
            log.info("loop: %s, block %d/%d", self.name, block, len(stream.blocks))
            # Replies are remembered, so after this rehearsal in one batch, which writes nothing,
            # a task costs a call of its own only if the block has changed an entry that it finds.
            self._propose(tasks, self._solve(tasks))
            for task in tasks:
                (event,) = self._solve([task])
                for proposal in self._propose([task], [event]):
                    event |= self._write(task, proposal)
                events.append({"block": block, "phase": "stream", **event})
            events += self._probe(stream.probes[block], block)
        return events

    def ranked(self, cues: Sequence[str], writing: bool) -> list[list[Address]]:
        found = self.index.candidates(self.bank, cues, writing) if self.index else [[]] * len(cues)
        if self.reranker is None:
            return found
        entries, asked = self.bank.entries(), list(zip(cues, found, strict=True))
        pairs = [(cue, entries[address]) for cue, own in asked for address in own]
        scores = dict(zip(pairs, self.reranker(pairs), strict=True))
        return [sorted(own, key=lambda a: -scores[cue, entries[a]]) for cue, own in asked]

    def hits(self, task: Task, ranked: Sequence[Address]) -> dict[str, bool]:
        holders = [address for address, topics in self.topics.items() if task.topic in topics]
        return retrieval_scores(ranked, holders, len(self.bank.space.levels))

    def _calibrate(self, tasks: Sequence[Task]) -> None:
        """Each index has a scale of its own, so it is tried on rules that it has entries for."""
        cues = [observe(task, "", False).cue for task in tasks if outdates(task)]
        if cues and self.index and self.evolver and self.settings.doubt:
            spread = cues[:: math.ceil(len(cues) / CALIBRATION_TASKS)]
            self.floor = np.quantile(self.index.confidence(self.bank, spread), self.settings.doubt)

    def _probe(self, tasks: Sequence[Task], block: int) -> list[Event]:
        place = {"block": block, "phase": "probe", "entries": len(self.topics) if self.index else 0}
        with self.bank.read_only():
            return [place | event for event in self._solve(tasks)]

    def _solve(self, tasks: Sequence[Task]) -> list[Event]:
        found, entries = self.ranked([task.query for task in tasks], False), self.bank.entries()
        read = [entries[ranked[0]] if ranked else None for ranked in found]
        replies = rewrites(self.retriever, tasks, read)
        supports = [prompts.parse_support(reply) for reply in replies]
        responses = self.executor(tasks, supports)
        return [
            {
                "method": self.name,
                "query": task.query,
                "read": read[i],
                **(self.hits(task, found[i]) if self.index and task.topic else {}),
                "support": supports[i],
                "response": responses[i],
                "support_cut_off": replies[i] is None,
                "correct": is_right(responses[i], task.answer, self.match),
            }
            for i, task in enumerate(tasks)
        ]

    def _propose(self, tasks: Sequence[Task], scored: Sequence[Event]) -> list[Proposal]:
        if self.evolver is None:
            return []
        seen = [observe(t, e["response"], e["correct"]) for t, e in zip(tasks, scored, strict=True)]
        cues, entries = [trajectory.cue for trajectory in seen], self.bank.entries()
        addresses = [ranked[0] if ranked else None for ranked in self.ranked(cues, writing=True)]
        if entries and self.index and self.floor > -math.inf:
            sure = np.greater_equal(self.index.confidence(self.bank, cues), self.floor)
            addresses = [a if found else None for a, found in zip(addresses, sure, strict=True)]
        shown = [entries[address] if address else None for address in addresses]
        replies = self.evolver(list(map(prompts.edit, seen, shown)))
        return list(map(Proposal, cues, addresses, shown, replies))

    def _write(self, task: Task, proposal: Proposal) -> Event:
        cue, address, entry, reply = proposal
        edit = screened(reply, entry, task, self.settings.entry_characters)
        if isinstance(edit, str):
            return {"edit": reply, "operation": "rejected", "reason": edit}
        if edit.operation == "insert":
            full = len(self.topics) == self.bank.space.capacity
            address = self.index.place(self.bank, cue) if self.index and not full else None
            if address is None:
                return {"edit": reply, "operation": "rejected", "reason": "bank full"}
        if address is None:
            return {"edit": reply, "operation": "retain"}
        write = self.bank.write(address, edit)
        # A task without a topic is no evidence that the entry is now about something else.
        if edit.operation == "insert" or (edit.operation == "revise" and task.topic):
            self.topics[address] = {task.topic}
        elif edit.operation == "merge":
            self.topics[address].add(task.topic)
        elif edit.operation == "clear":
            del self.topics[address]
        event: Event = {"edit": reply, "operation": edit.operation, "address": list(address)}
        if edit.operation in ("revise", "merge"):
            event["edit_distance"] = edit_distance(write.old_text or "", write.new_text or "")
        return event
