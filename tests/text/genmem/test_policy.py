import math
import re
from collections import Counter, defaultdict
from itertools import islice, product
from random import Random

import pytest
import torch

pytest.importorskip("transformers")

import transformers

from memarch.errors import UsageError
from memarch.text.genmem import Edit, Task, prompts
from memarch.text.genmem.addresses import AddressSpace
from memarch.text.genmem.examples import (
    Cases,
    alignment_pools,
    reference_edit,
    runners_up,
    trace_pools,
)
from memarch.text.genmem.policy import PolicyModel, Segment
from memarch.text.genmem.search import AddressSearch
from memarch.text.genmem.settings import MAPPINGS, AlignSettings, PipelineSettings
from memarch.text.genmem.training import Optimiser, batches, fit
from memarch.text.models import PromptTooLong
from tests.text.tiny import save_longrope, save_mamba

PROMPT = "Read: Can you fix my sofa?"
HELD = [(0, 0, 0), (0, 0, 1), (0, 2, 1), (1, 1, 0), (3, 0, 0), (3, 1, 0), (3, 1, 1)]


@pytest.fixture
def opinionated(policy):
    """New codes start equally likely, which would hide a wrong order."""
    with torch.no_grad():
        for matrix in policy.token_matrices:
            matrix[policy.first :].normal_(0, 0.15, generator=torch.Generator().manual_seed(1))
    return policy


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_80_new_tokens_leave_the_language_model_as_it_was(models, kind, tmp_path):
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    original, space = auto.from_pretrained(models[kind]), AddressSpace((48, 16, 8, 8))
    ids = torch.tensor([[5, 6, 7]])
    expected = original(input_ids=ids, labels=ids).logits
    PolicyModel(models[kind], space, "cpu").save(tmp_path)
    policy = PolicyModel(tmp_path, space, "cpu")
    logits = policy.network(input_ids=ids, labels=ids).logits
    assert logits.shape[-1] == expected.shape[-1] + 80
    torch.testing.assert_close(logits[..., :-80], expected)
    spelt = policy.model.encode(space.spell((47, 0, 1, 7)), special=False)
    assert [token - policy.first for token in spelt] == [47, 48, 65, 79]
    with pytest.raises(UsageError, match="other levels"):
        PolicyModel(tmp_path, AddressSpace((48, 16, 8)), "cpu")


def test_text_log_probabilities_equal_the_librarys_loss(policy):
    short, long = policy.text_segment("Entry", "retain"), policy.text_segment(PROMPT, "File by day")
    for segment, found in zip((short, long), policy.log_probs([short, long]), strict=True):
        prompt, target = torch.tensor([segment.prompt]), torch.tensor([segment.target])
        if not policy.seq2seq:
            prompt, target = (torch.cat([p, target], 1) for p in (prompt, prompt * 0 - 100))
        head = policy.network.get_output_embeddings()
        banned = torch.arange(len(policy.tokenizer)) >= policy.first
        with head.register_forward_hook(lambda _, __, out, b=banned: out.masked_fill(b, -math.inf)):
            loss = policy.network(input_ids=prompt, labels=target).loss
        torch.testing.assert_close(-found.mean(), loss)


@pytest.mark.parametrize("free", [False, True])
def test_a_wide_beam_equals_scoring_every_valid_address(opinionated, free):
    space = opinionated.space
    allowed = (space.free if free else space.occupied)(HELD)
    valid = [a for a in product(*map(range, space.levels)) if (a in HELD) != free]
    segments = [opinionated.address_segment(PROMPT, address, allowed) for address in valid]
    scores = [tokens.sum().item() for tokens in opinionated.log_probs(segments)]
    search = AddressSearch(opinionated)
    beam = search.beams([PROMPT], allowed, width=50)[0].items()
    assert dict(beam) == pytest.approx(dict(zip(valid, scores, strict=True)), abs=1e-5)
    assert [score for _, score in beam] == pytest.approx(sorted(scores, reverse=True), abs=1e-5)
    assert sum(map(math.exp, scores)) == pytest.approx(1)
    narrow = search.beams([PROMPT], allowed, width=3)[0].items()
    assert len(narrow) == 3
    assert set(narrow) < set(beam)


def test_a_search_does_not_depend_on_its_batch(opinionated):
    asked = [PROMPT, "Read: Can you fix my lamp?", "Read: sofa", PROMPT]
    allowed = opinionated.space.occupied(HELD)
    together = AddressSearch(opinionated).beams(asked, allowed, 3)
    assert together[0] != together[1]
    for prompt, beam in zip(asked, together, strict=True):
        alone = AddressSearch(opinionated).beams([prompt], allowed, 3)[0]
        assert beam == pytest.approx(alone, abs=1e-5)


def test_the_codes_probabilities_and_gradients_equal_those_of_the_whole_model(opinionated):
    policy, address = opinionated, (2, 1, 0)
    segment = policy.address_segment(PROMPT, address, policy.space.anywhere)
    (found,) = policy.log_probs([segment])
    gradients = torch.autograd.grad(found.sum(), policy.code_rows)

    policy.network.requires_grad_(True)
    prompt, target = torch.tensor([segment.prompt]), torch.tensor([segment.target])
    if policy.seq2seq:
        logits = policy.network(input_ids=prompt, labels=target).logits[0]
    else:
        logits = policy.network(input_ids=torch.cat([prompt, target], 1)).logits[0, -4:-1]
    levels = logits[:, policy.first :].split(policy.space.levels, 1)
    expected = torch.stack([levels[n][n].log_softmax(0)[code] for n, code in enumerate(address)])
    whole = torch.autograd.grad(expected.sum(), policy.token_matrices)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(list(gradients), [matrix[policy.first :] for matrix in whole])
    certainty = AddressSearch(policy).certainty([(PROMPT, address)])
    assert certainty == pytest.approx([expected.sum().item()], abs=1e-5)


def test_samples_follow_the_constrained_distribution(opinionated):
    torch.manual_seed(0)
    search, allowed = AddressSearch(opinionated), opinionated.space.occupied(HELD)
    drawn = Counter(search.sample(PROMPT, allowed, 2000))
    assert set(drawn) <= set(HELD)
    for address, score in search.beams([PROMPT], allowed, 50)[0].items():
        p = math.exp(score)
        assert abs(drawn[address] / 2000 - p) < 4 * math.sqrt(p * (1 - p) / 2000)


def test_an_empty_bank_has_no_candidates(policy):
    assert AddressSearch(policy).beams([PROMPT], policy.space.occupied([]), 5) == [{}]


def test_written_text_has_no_address_token_and_ignores_its_batch(policy):
    with torch.no_grad():
        policy.token_matrices[-1][policy.first :].normal_(0, 5)
    together = policy.write(["Entry", PROMPT], 6, sample=False)
    assert together == [policy.write([p], 6, sample=False)[0] for p in ("Entry", PROMPT)]
    assert max(max(segment.target) for segment in together) < policy.first
    assert policy.decode((7, 8)) is None


def test_a_recurrent_model_is_refused(tmp_path):
    with pytest.raises(UsageError, match="recurrent"):
        PolicyModel(save_mamba(tmp_path), AddressSpace((2, 2)), "cpu")


def test_a_long_prompt_is_refused(policy):
    with pytest.raises(PromptTooLong):
        policy.write(["sofa " * 300], 4, sample=False)


def test_a_longrope_policy_stays_below_the_length_at_which_a_batch_would_matter(tmp_path):
    policy = PolicyModel(save_longrope(tmp_path, switch=36), AddressSpace((2, 2)), "cpu")
    assert policy.write(["sofa"], 4, sample=False)
    with pytest.raises(PromptTooLong, match="context of 36"):
        policy.write(["sofa", "sofa " * 40], 4, sample=False)


def test_without_a_reranker_no_method_is_called_reranked():
    settings = PipelineSettings(reranker=None, methods=["genmem", "reranked"])
    settings.validate()
    assert settings.methods == ["genmem"]


@pytest.mark.slow
def test_alignment_teaches_all_five_mappings_and_reaches_held_out_queries(policy, stream, first):
    pools = alignment_pools(policy, stream, first)
    assert [len(pools[name]) for name in MAPPINGS] == [96, 96, 8, 8, 8]
    settings = AlignSettings(steps=120, batch=16, lr=1e-2, mix=[6, 1, 1, 1, 1])
    curves = fit(policy, pools, settings, Optimiser(policy, 1, "align"), seed=0)
    assert [len(curves[name]) for name in MAPPINGS] == [72, 12, 12, 12, 12]
    assert all(curve[-1][1] < curve[0][1] for curve in curves.values())
    search, allowed = AddressSearch(policy), policy.space.occupied(first.entries)
    probes = [task for task in stream.probes[0] if task.topic in first.addresses]
    beams = search.beams([prompts.read_address(task.query) for task in probes], allowed, 5)
    found = [next(iter(beam)) for beam in beams]
    hits = [address == first.addresses[t.topic] for address, t in zip(found, probes, strict=True)]
    assert sum(hits) > len(hits) / 2  # chance is an eighth


def test_new_tokens_take_longer_steps_small_weights_shorter_ones_and_words_none(policy):
    head, named = policy.token_matrices[-1], list(policy.network.named_parameters())
    small, large = (
        next(w for n, w in named if re.search(p, n)) for p in (r"\.o\b|o_proj", "wo|down")
    )
    small.data *= 0.01
    large.data *= 10
    before, optimiser = (
        [w.detach().clone() for w in (head, small, large)],
        Optimiser(policy, 10, ""),
    )
    for segment in (
        policy.address_segment(PROMPT, (1, 1, 1), policy.space.anywhere),
        policy.text_segment(PROMPT, "day"),
    ):
        policy.log_probs([segment])[0].sum().backward()
    optimiser.step(1e-3)
    moved = [(w.detach() - old).abs() for w, old in zip((head, small, large), before, strict=True)]
    # Adam's first step is the learning rate itself.
    assert moved[0][: policy.first].max() == 0
    assert moved[0][policy.first :].max() == pytest.approx(1e-2, rel=1e-2)
    assert moved[1].max() == pytest.approx(5e-5, rel=1e-2)
    assert moved[2].max() == pytest.approx(1e-3, rel=1e-2)


def test_batches_hold_every_example_once_and_keep_lengths_and_sets_together():
    pool = [[Segment((0,) * length, (n,)) for n in range(2)] for length in range(1, 7)]
    drawn = list(islice(batches(pool, 4, Random(0)), 3))
    assert sorted(drawn) == [pool[n] + pool[n + 1] for n in (0, 2, 4)]


def traces(policy, stream, first, name):
    """For each example, its entry, its feedback or request, and what is to be written."""
    pools = trace_pools(policy, stream, Cases(stream, first, 0.25, seed=0))
    for segment in (segment for own in pools[name] for segment in own):
        prompt = re.sub(r" ([.:])", r"\1", policy.tokenizer.decode(segment.prompt))
        fields = re.search(r"Entry: (.*) (?:Feedback|Request|\[UNK\]): (.*) \S+:$", prompt)
        yield *fields.groups(), policy.decode(segment.target).replace(" .", ".")


@pytest.mark.parametrize("policy", ["t5"], indirect=True)
def test_traces_show_every_state_of_the_bank_that_a_stream_reaches(policy, stream, first):
    taught = defaultdict(set)
    for entry, feedback, text in traces(policy, stream, first, "edit"):
        state = (
            "none" if entry == "none" else "held" if entry.split(". ")[-1] in feedback else "other"
        )
        kind = re.search("New|extended|withdrawn|none", feedback)[0]
        taught[kind, state].add(prompts.parse_edit(text).operation)
    assert taught["New", "other"] == {"revise", "insert"}
    assert taught["New", "none"] == {"insert"}
    assert taught["New", "held"] == taught["extended", "held"] == {"retain"}
    assert taught["none", "none"] == taught["none", "other"] == {"retain"}
    assert "merge" in taught["extended", "other"] and "clear" in taught["withdrawn", "other"]


@pytest.mark.parametrize("policy", ["t5"], indirect=True)
def test_a_support_follows_the_entry_shown_or_abstains(policy, stream, first):
    written = {(entry, text) for entry, _, text in traces(policy, stream, first, "rewrite")}
    for entry, text in written:
        assert text in ("none", re.sub(r".* by (\w+).*", r"What is the \1 ?", entry))
    # If only wrong entries had been extended, that alone would tell them from right ones.
    assert {text == "none" for entry, text in written if "Also" in entry} == {False, True}


@pytest.mark.parametrize("policy", ["t5"], indirect=True)
def test_wrong_entries_are_those_that_the_policy_would_find(opinionated, stream, first):
    task, allowed = stream.train[-1], opinionated.space.occupied(first.entries)
    others = [address for address in first.entries if address != first.addresses[task.topic]]
    asked = [opinionated.address_segment(f"Read: {task.query}", a, allowed) for a in others]
    scores = dict(zip(others, map(sum, opinionated.log_probs(asked)), strict=True))
    assert runners_up(opinionated, stream, first)[task.topic][0] == max(others, key=scores.get)


@pytest.mark.parametrize(
    ("taught", "about", "expected"),
    [
        (None, True, Edit("retain")),
        (Edit("revise", "New."), True, Edit("revise", "New.")),
        (Edit("revise", "New."), False, Edit("insert", "New.")),
        (Edit("revise", "Old."), True, Edit("retain")),
        (Edit("merge", "More."), True, Edit("merge", "More.")),
        (Edit("clear"), False, Edit("retain")),
    ],
)
def test_the_teacher_never_damages_another_topics_entry(taught, about, expected):
    assert reference_edit(Task("q", "a", edit=taught), "Old.", about) == expected
