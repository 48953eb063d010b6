"""GRPO on rollouts of two turns: an address, then a text. Its judge gives the rewards.

TRL's trainer takes causal models only, and scores tokens over the whole vocabulary where these
are drawn from the valid codes.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from statistics import fmean, pstdev
from typing import NamedTuple

import torch
from torch import Tensor

from memarch.text.genmem import prompts
from memarch.text.genmem.addresses import Address, shared_levels
from memarch.text.genmem.bank import Edit
from memarch.text.genmem.batching import in_batches
from memarch.text.genmem.examples import Case, Cases, reference_edit
from memarch.text.genmem.policy import PolicyModel, Segment
from memarch.text.genmem.roles import Executor, Writer, rewrites, screened
from memarch.text.genmem.search import AddressSearch
from memarch.text.genmem.settings import RlSettings
from memarch.text.genmem.tasks import Task, Trajectory, is_right, observe
from memarch.text.genmem.training import Curves, Optimiser, endless

BATCH = 16
SAMPLED_TOGETHER = 64

log = logging.getLogger(__name__)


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


class Rollout(NamedTuple):
    address: Segment
    text: Segment
    reward: Reward


@dataclass(frozen=True)
class Grpo:
    policy: PolicyModel
    reference: PolicyModel
    judge: Judge
    cases: Cases
    settings: RlSettings
    optimiser: Optimiser
    max_tokens: int

    def train(self, tasks: Sequence[Task], seed: int) -> Curves:
        s, queue = self.settings, endless(tasks, Random(seed))
        torch.manual_seed(seed)
        reads = (case for task in queue for case in self.cases.reads(task))
        writes = (case for task in queue for case in self.cases.writes(task))
        curves: Curves = defaultdict(list)
        for step in range(1, s.steps + 1):
            count = (s.contexts + step % 2) // 2
            groups = self.roll_out(list(islice(reads, count)), writing=False)
            groups += self.roll_out(list(islice(writes, s.contexts - count)), writing=True)
            self.update(groups)
            rewards = [rollout.reward for group in groups for rollout in group]
            terms = dict(zip(Reward._fields, zip(*rewards, strict=True), strict=True))
            terms["total"] = tuple(map(sum, rewards))
            terms["groups with an advantage"] = tuple(any(advantages(g)) for g in groups)
            for name, values in terms.items():
                curves[name].append((step, round(fmean(values), 4)))
            log.info("rl %d/%d, reward %.2f", step, s.steps, curves["total"][-1][1])
        return curves

    def roll_out(self, cases: Sequence[Case], writing: bool) -> list[list[Rollout]]:
        """A group for each case."""
        policy, bank, search = self.policy, self.cases.bank, AddressSearch(self.policy)
        trajectories = self.judge.trajectories(cases) if writing else [None] * len(cases)
        lookups, firsts, asked = [], [], []
        for (task, own, found), seen in zip(cases, trajectories, strict=True):
            entries = bank.entries | {bank.addresses[task.topic]: own or ""}
            allowed = policy.space.occupied(address for address in entries if entries[address])
            prompt = prompts.write_address(seen.cue) if seen else prompts.read_address(task.query)
            for address in search.sample(prompt, allowed, self.settings.group):
                text = entries[address]
                shown = text if found else None
                lookups.append((task, address, shown))
                firsts.append(policy.address_segment(prompt, address, allowed))
                asked.append(
                    prompts.edit(seen, shown) if seen else prompts.rewrite(task.query, text)
                )
        batches = in_batches(asked, SAMPLED_TOGETHER)
        seconds = [turn for b in batches for turn in policy.write(b, self.max_tokens, sample=True)]
        attempts = [
            Attempt(*lookup, policy.decode(turn.target))
            for lookup, turn in zip(lookups, seconds, strict=True)
        ]
        rewards = self.judge.writes(attempts) if writing else self.judge.reads(attempts)
        return in_batches(list(map(Rollout, firsts, seconds, rewards)), self.settings.group)

    def update(self, groups: Sequence[Sequence[Rollout]]) -> None:
        """A group whose rewards are all equal has nothing to teach, and is left out."""
        s, policy = self.settings, self.policy
        # Rollouts often repeat a turn, which then needs only one pass.
        uses: dict[Segment, list[tuple[float, float]]] = defaultdict(list)
        for group in groups:
            if any(gains := advantages(group)):
                for (address, text, _), gain in zip(group, gains, strict=True):
                    weight = 1 / (len(address.target + text.target) * len(group) * len(groups))
                    uses[address].append((gain, weight))
                    uses[text].append((gain, weight))
        order = sorted(uses, key=lambda turn: (len(turn.prompt), turn.prompt))
        batches = in_batches([turn for turn in order if turn.choices], BATCH)
        batches += in_batches([turn for turn in order if not turn.choices], BATCH)
        with torch.no_grad():
            anchors = [self.reference.log_probs(batch) for batch in batches]
        old: dict[Segment, Tensor] = {}
        for _ in range(s.updates):
            for batch, anchor in zip(batches, anchors, strict=True):
                losses = []
                for turn, new, fixed in zip(batch, policy.log_probs(batch), anchor, strict=True):
                    drawn = old.setdefault(turn, new.detach())
                    losses += [
                        weight * token_losses(new, drawn, fixed, gain, s.clip, s.kl).sum()
                        for gain, weight in uses[turn]
                    ]
                torch.stack(losses).sum().backward()
            self.optimiser.step(s.lr)


def advantages(group: Sequence[Rollout]) -> list[float]:
    rewards = [sum(rollout.reward) for rollout in group]
    mean, spread = fmean(rewards), pstdev(rewards)
    return [(reward - mean) / spread if spread > 1e-9 else 0.0 for reward in rewards]


def token_losses(
    new: Tensor, old: Tensor, reference: Tensor, advantage: float, clip: float, kl: float
) -> Tensor:
    """From log-probabilities under the policy now, when it drew the rollout, and before RL."""
    ratio, gap = (new - old).exp(), reference - new
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return kl * (gap.exp() - gap - 1) - gain
