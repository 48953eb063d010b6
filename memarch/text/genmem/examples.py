"""What the policy is taught: the five alignment mappings, and traces of the two memory roles."""

from random import Random
from typing import NamedTuple

from memarch.text.genmem import prompts
from memarch.text.genmem.addresses import Address
from memarch.text.genmem.bank import Edit
from memarch.text.genmem.codebook import FirstBank
from memarch.text.genmem.policy import PolicyModel, Segment
from memarch.text.genmem.search import AddressSearch
from memarch.text.genmem.settings import MAPPINGS, TRACE_STEPS
from memarch.text.genmem.tasks import Stream, Task, gives_away, normalised, observe, outdates

Pools = dict[str, list[list[Segment]]]
"""Sets of examples. A set stays in one batch, where what its members share cancels out."""
RIVALS = 4
"""A wrong entry is one of this many runners-up of the policy, as that of a real lookup is."""
OFTEN = 0.4
"""The share of tasks that are also shown with no entry, and of edits with one that has them."""


class Case(NamedTuple):
    """A training task, and what the entry for its topic says. None if the bank has none."""

    task: Task
    entry: str | None
    found: bool = True
    """Whether the lookup returns an entry, be it the wrong one."""


class Cases:
    """The states in which a stream can find the bank. Traces and GRPO both draw on them."""

    def __init__(self, stream: Stream, bank: FirstBank, missing: float, seed: int) -> None:
        self.bank, self.missing, self.random = bank, missing, Random(seed)
        self.versions = {address: [text] for address, text in bank.entries.items()}
        for task in stream.train:
            if task.edit and (edited := task.edit.applied_to(bank.entry(task.topic))):
                self.versions[bank.addresses[task.topic]].append(edited)

    def reads(self, task: Task) -> list[Case]:
        # The retriever sees the edited entry, or it could learn each topic's rule by heart.
        first = self.bank.entry(task.topic)
        entry = (task.edit and task.edit.applied_to(first)) or first
        return [Case(task, entry), *self._sometimes(self.missing, Case(task, None))]

    def writes(self, task: Task) -> list[Case]:
        first = self.bank.entry(task.topic)
        entry = self.version(self.bank.addresses[task.topic]) if outdates(task) else first
        cases = [Case(task, entry), *self._sometimes(self.missing, Case(task, None))]
        cases += self._sometimes(OFTEN, Case(task, None, found=False))
        if task.edit and task.edit.text:
            cases += self._sometimes(OFTEN, Case(task, task.edit.applied_to(first)))
        return cases

    def version(self, address: Address) -> str:
        """The entry at first, or after some task's edit, so that its wording gives nothing away."""
        versions = self.versions[address]
        return self.random.choice([versions[0], self.random.choice(versions)])

    def _sometimes(self, share: float, case: Case) -> list[Case]:
        possible = case.entry or len(self.versions) > 1
        return [case] if possible and self.random.random() < share else []


def alignment_pools(policy: PolicyModel, stream: Stream, bank: FirstBank) -> Pools:
    pools: Pools = {name: [] for name in MAPPINGS}
    pools["query"], pools["trajectory"] = _addressing(policy, stream, bank)
    for experience in stream.experiences:
        address = bank.addresses[experience.id]
        prompt, spelt = prompts.entry_address(experience.text), policy.space.spell(address)
        pools["experience"].append([policy.address_segment(prompt, address, policy.space.anywhere)])
        for name, prompt, text in (
            ("to_experience", prompts.recite(spelt), bank.entries[address]),
            ("to_description", prompts.describe(spelt), experience.description),
        ):
            if text:
                pools[name].append([policy.text_segment(prompt, text)])
    return pools


def trace_pools(policy: PolicyModel, stream: Stream, cases: Cases) -> Pools:
    """A trace is an address, the entry that the lookup returns, and a rewrite or an edit."""
    pools: Pools = {name: [] for name in TRACE_STEPS}
    pools["read_address"], pools["write_address"] = _addressing(policy, stream, cases.bank)
    random, rivals = cases.random, runners_up(policy, stream, cases.bank)
    for task in stream.train:
        rewrites, edits = [], []
        for _, own, _ in cases.reads(task):
            entry = own or cases.version(random.choice(rivals[task.topic]))
            support = (task.hint or own) if own else prompts.NOTHING
            rewrites.append(policy.text_segment(prompts.rewrite(task.query, entry), support))
        other = random.choice(stream.train).answer
        mistake = "" if normalised(other) == normalised(task.answer) else other
        for _, own, found in cases.writes(task):
            shown = own or (cases.version(random.choice(rivals[task.topic])) if found else None)
            edit = reference_edit(task, shown, about=bool(own))
            success = bool(own) and edit.operation != "revise"
            seen = observe(task, task.answer if success else mistake, success)
            if not gives_away(edit.text, task.answer):
                edits.append(policy.text_segment(prompts.edit(seen, shown), str(edit)))
        pools["rewrite"].append(rewrites)
        pools["edit"] += [edits] if edits else []
    return pools


def runners_up(policy: PolicyModel, stream: Stream, bank: FirstBank) -> dict[str, list[Address]]:
    """For each topic, where the policy looks when the topic has no entry."""
    asked = {task.topic: prompts.read_address(task.query) for task in stream.train}
    allowed = policy.space.occupied(bank.entries)
    beams = AddressSearch(policy).beams(list(asked.values()), allowed, RIVALS + 1)
    return {
        topic: [address for address in beam if address != bank.addresses[topic]][:RIVALS]
        for topic, beam in zip(asked, beams, strict=True)
    }


def reference_edit(task: Task, entry: str | None, about: bool) -> Edit:
    """The teacher's edit of `entry`. `about`: the entry is the one for the task's topic."""
    if task.edit is None or (task.edit.text and task.edit.text in (entry or "")):
        return Edit("retain")
    if outdates(task):
        return Edit("revise" if about else "insert", task.edit.text)
    return task.edit if about else Edit("retain")


def _addressing(policy: PolicyModel, stream: Stream, bank: FirstBank) -> list[list[list[Segment]]]:
    """The retriever's pool, and the evolver's."""

    def example(prompt: str, task: Task) -> list[Segment]:
        return [policy.address_segment(prompt, bank.addresses[task.topic], policy.space.anywhere)]

    return [
        [example(prompts.read_address(task.query), task) for task in stream.train],
        [example(prompts.write_address(observe(t, "", False).cue), t) for t in stream.train],
    ]
