"""The reward of one memory operation: for its process, and for what it did to the task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memarch.text.genmem import prompts
from memarch.text.genmem.addresses import Address, shared_levels
from memarch.text.genmem.bank import Edit
from memarch.text.genmem.examples import Case, reference_edit
from memarch.text.genmem.roles import Executor, Writer, rewrites, screened
from memarch.text.genmem.tasks import Task, Trajectory, is_right, observe


class Attempt(NamedTuple):
    """The address that a rollout generated, the entry there, and what it then wrote."""

    task: Task
    address: Address
    entry: str | None
    reply: str | None


class Reward(NamedTuple):
    """The total is their sum. The first three are the process reward."""

    format: float
    strategy: float
    address: float
    outcome: float


@dataclass(frozen=True)
class Judge:
    """It knows the training tasks' topics, edits and answers, which the policy never sees."""

    addresses: dict[str, Address]
    executor: Executor
    rewriter: Writer
    """Stays fixed, so that an edit's reward does not move with the retriever."""
    match: str
    partial: float
    longest: int

    def trajectories(self, cases: Sequence[Case]) -> list[Trajectory]:
        """How each task goes with its topic's entry."""
        tasks = [case.task for case in cases]
        written = self._supports(tasks, [case.entry for case in cases])
        return [
            observe(task, response, is_right(response, task.answer, self.match))
            for task, response in zip(tasks, self.executor(tasks, written), strict=True)
        ]

    def reads(self, attempts: Sequence[Attempt]) -> list[Reward]:
        written = [prompts.parse_support(attempt.reply) for attempt in attempts]
        outcomes = self._outcomes([attempt.task for attempt in attempts], written)
        rewards = []
        for attempt, support, outcome in zip(attempts, written, outcomes, strict=True):
            valid, near = bool(attempt.reply), self._nearness(attempt)
            rewards.append(Reward(valid, valid and bool(support) == (near == 1), near, outcome))
        return rewards

    def writes(self, attempts: Sequence[Attempt]) -> list[Reward]:
        """The outcome is that of the task done again with the edited entry."""
        process, texts = [], []
        for attempt in attempts:
            task, _, entry, reply = attempt
            edit, near = screened(reply, entry, task, self.longest), self._nearness(attempt)
            wanted = reference_edit(task, entry, about=near == 1).operation
            chosen = edit.operation if isinstance(edit, Edit) else None
            process.append((chosen is not None, chosen == wanted, near))
            texts.append(edit.applied_to(entry) if isinstance(edit, Edit) else entry)
        tasks = [attempt.task for attempt in attempts]
        outcomes = self._outcomes(tasks, self._supports(tasks, texts))
        # A withdrawn rule has no later task, and doing the last one again would punish clearing.
        return [
            Reward(*terms, outcome=0.0 if task.edit == Edit("clear") else outcome)
            for terms, task, outcome in zip(process, tasks, outcomes, strict=True)
        ]

    def _supports(self, tasks: Sequence[Task], entries: Sequence[str | None]) -> list[str]:
        return list(map(prompts.parse_support, rewrites(self.rewriter, tasks, entries)))

    def _nearness(self, attempt: Attempt) -> float:
        right = self.addresses[attempt.task.topic]
        return shared_levels(attempt.address, right) / len(right)

    def _outcomes(self, tasks: Sequence[Task], written: Sequence[str]) -> list[float]:
        with_memory, without = (
            self.executor(tasks, written),
            self.executor(tasks, [""] * len(tasks)),
        )
        outcomes = []
        for task, *responses in zip(tasks, with_memory, without, strict=True):
            helped, alone = (is_right(response, task.answer, self.match) for response in responses)
            outcomes.append(helped - alone + self.partial * (helped and alone))
        return outcomes
