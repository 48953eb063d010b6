import math

import pytest
import torch
from scipy.stats import ttest_ind

pytest.importorskip("transformers")

from memarch.text.genmem import Edit, Task
from memarch.text.genmem.examples import Case, Cases, trace_pools
from memarch.text.genmem.grpo import Attempt, Grpo, Judge, Reward, Rollout, advantages, token_losses
from memarch.text.genmem.policy import PolicyModel
from memarch.text.genmem.roles import function_executor
from memarch.text.genmem.settings import MidSettings, RlSettings
from memarch.text.genmem.training import Optimiser, fit
from tests.text.genmem.making import follow_the_support

RIGHT, NEAR, FAR = (0, 0), (0, 1), (1, 0)
ENTRIES = {RIGHT: "By city.", NEAR: "By day.", FAR: "By day."}
RECORD = "city: Oslo, day: Monday"


def judge_of(addresses=None, executor=follow_the_support):
    def copy_the_entry(prompts):
        return [prompt.splitlines()[0] for prompt in prompts]

    answer = function_executor(executor)
    return Judge(addresses or {"t": RIGHT}, answer, copy_the_entry, "exact", 0.3, longest=100)


def attempts_at(task, pairs):
    return [Attempt(task, address, ENTRIES[address], reply) for address, reply in pairs]


def group_of(rewards, turns=None):
    turns = turns or [(None, None)] * len(rewards)
    return [Rollout(*t, Reward(r, 0, 0, 0)) for t, r in zip(turns, rewards, strict=True)]


@pytest.fixture
def trainer(policy, stream, first, tmp_path):
    def make(**settings):
        policy.save(tmp_path)
        reference, judge = PolicyModel(tmp_path, policy.space, "cpu"), judge_of(first.addresses)
        cases, optimiser = Cases(stream, first, 0.25, seed=0), Optimiser(policy, 10, "rl")
        return Grpo(policy, reference, judge, cases, RlSettings(**settings), optimiser, 6)

    return make


@pytest.mark.parametrize(
    ("with_memory", "without", "reward"),
    [(True, False, 1), (False, True, -1), (True, True, 0.3), (False, False, 0)],
)
def test_the_four_outcome_rewards(with_memory, without, reward):
    judge = judge_of(executor=lambda q, c, support: str(with_memory if support else without))
    assert (
        judge.reads(attempts_at(Task("q", "True", "t"), [(RIGHT, "a hint")]))[0].outcome == reward
    )


def test_a_reads_rewards():
    attempts = [(RIGHT, "city"), (RIGHT, "none"), (NEAR, "day"), (FAR, "none"), (RIGHT, None)]
    assert judge_of().reads(attempts_at(Task("q", "Oslo", "t", RECORD), attempts)) == [
        Reward(1, 1, 1, 1),
        Reward(1, 0, 1, 0),
        Reward(1, 0, 0.5, 0),
        Reward(1, 1, 0, 0),
        Reward(0, 0, 1, 0),
    ]


def test_a_writes_rewards():
    task = Task("q", "Monday", "t", RECORD, "Now by day.", edit=Edit("revise", "Use the day."))
    replies = ["revise: Use the day.", "retain", "revise: day, so Monday", "perhaps", "clear"]
    attempts = [*((RIGHT, reply) for reply in replies), (FAR, "insert: Use the day.")]
    assert judge_of().writes(attempts_at(task, attempts)) == [
        Reward(1, 1, 1, 1),
        Reward(1, 0, 1, 0),
        Reward(0, 0, 1, 0),
        Reward(0, 0, 1, 0),
        Reward(1, 0, 1, 0),
        Reward(1, 1, 0, 1),
    ]


def test_with_no_entry_only_an_insertion_is_rewarded():
    task = Task("q", "Monday", "t", RECORD, "Now by day.", edit=Edit("revise", "Use the day."))
    replies = ["insert: Use the day.", "revise: Use the day.", "retain"]
    rewards = judge_of().writes([Attempt(task, FAR, None, reply) for reply in replies])
    assert rewards == [Reward(1, 1, 0, 1), Reward(0, 0, 0, 0), Reward(1, 0, 0, 0)]


def test_clearing_a_withdrawn_rule_beats_keeping_it():
    task = Task("q", "Oslo", "t", RECORD, "Withdrawn.", edit=Edit("clear"))
    cleared, kept = judge_of().writes(attempts_at(task, [(RIGHT, "clear"), (RIGHT, "retain")]))
    assert sum(cleared) > sum(kept)


def test_advantages_are_relative_to_the_group():
    assert advantages(group_of([5, 5, 9, 9])) == [-1, -1, 1, 1]
    assert advantages(group_of([0.1 + 0.2, 0.3])) == [0, 0]


@pytest.mark.parametrize(
    ("ratio", "advantage", "gain"),
    [(1.1, 2, 2.2), (1.5, 2, 2.4), (0.5, 2, 1.0), (1.5, -2, -3.0), (0.5, -2, -1.6)],
)
def test_the_objective_is_clipped_only_where_it_would_gain(ratio, advantage, gain):
    old = torch.tensor(0.4).log()
    new = old + math.log(ratio)
    assert token_losses(new, old, new, advantage, 0.2, 0.04) == pytest.approx(-gain)


def test_the_penalty_averages_to_the_kl_divergence():
    ours, theirs = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    losses = token_losses(ours.log(), ours.log(), theirs.log(), 0, 0.2, kl=1)
    categorical = torch.distributions.Categorical
    expected = torch.distributions.kl_divergence(categorical(ours), categorical(theirs))
    torch.testing.assert_close(ours @ losses, expected)


def test_sharing_repeated_turns_leaves_the_gradient_as_defined(policy, trainer):
    where = [
        policy.address_segment("Read sofa", a, policy.space.anywhere)
        for a in [(0, 1, 1), (2, 0, 1)]
    ]
    texts = [policy.text_segment("Entry sofa", text) for text in ("none", "What is the day")]
    turns = [(where[0], texts[0]), (where[0], texts[1]), (where[1], texts[1]), (where[0], texts[0])]
    grpo = trainer()
    optimiser = grpo.optimiser
    optimiser.step = lambda lr: None
    grpo.update([group_of([0, 2, 2, 0], turns)])
    means = torch.stack([torch.cat([policy.log_probs([s])[0] for s in t]).mean() for t in turns])
    expected = torch.autograd.grad(-means @ torch.tensor([-1.0, 1, 1, -1]) / 4, optimiser.weights)
    torch.testing.assert_close([weight.grad for weight in optimiser.weights], list(expected))


@pytest.mark.parametrize("policy", ["llama"], indirect=True)
def test_rollouts_meet_banks_that_lack_the_tasks_entry(policy, trainer, stream, first):
    task = next(task for task in stream.train if task.edit and task.edit.operation == "revise")
    cases = [Case(task, "File by piano."), Case(task, None), Case(task, None, found=False)]
    torch.manual_seed(0)
    present, missing, unfound = trainer(group=48).roll_out(cases, writing=True)
    assert {
        "piano" in policy.tokenizer.decode(r.text.prompt) for r in present if r.reward.address == 1
    } == {True}
    assert max(rollout.reward.address for rollout in missing + unfound) < 1
    assert all("Entry : none" in policy.tokenizer.decode(r.text.prompt) for r in unfound)


@pytest.mark.parametrize("policy", ["llama"], indirect=True)
def test_groups_without_an_advantage_move_no_weight(policy, trainer):
    turns = (
        policy.address_segment("Read", (0, 1, 1), policy.space.anywhere),
        policy.text_segment("Entry", "none"),
    )
    grpo = trainer()
    grpo.optimiser.weights[-1].data += 0.1  # so that the KL penalty alone would have a gradient
    before = [weight.detach().clone() for weight in grpo.optimiser.weights]
    grpo.update([group_of([3, 3], [turns, turns])])
    assert all(map(torch.equal, before, grpo.optimiser.weights))


@pytest.mark.parametrize("policy", ["llama"], indirect=True)
def test_grpo_raises_the_reward(policy, trainer, stream, first):
    # No example shows an address, so whatever the policy learns of them comes from the reward.
    pools = trace_pools(policy, stream, Cases(stream, first, 0.25, seed=0))
    taught = MidSettings(steps=50, batch=8, lr=2e-2, mix=[0, 1, 0, 1])
    fit(policy, pools, taught, Optimiser(policy, 1, "mid"), seed=0)
    task = next(task for task in stream.train if task.edit is None)
    judged, grpo = trainer(group=64), trainer(steps=14, contexts=2, lr=2e-3)

    def rewards(writing):
        (group,) = judged.roll_out([Case(task, first.entry(task.topic))], writing)
        return [sum(rollout.reward) for rollout in group]

    torch.manual_seed(0)
    before = {writing: rewards(writing) for writing in (False, True)}
    grpo.train([task], seed=0)
    for writing, earlier in before.items():
        assert ttest_ind(rewards(writing), earlier, alternative="greater").pvalue < 1e-4, writing
