import re
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("transformers")
pytest.importorskip("sklearn")

from memarch.errors import UsageError
from memarch.text.genmem import Bank, Edit, Stream, Task
from memarch.text.genmem.batching import remembered
from memarch.text.genmem.indexes import (
    ContentIndex,
    GeneratedIndex,
    embedding_similarity,
    tfidf_similarity,
)
from memarch.text.genmem.loop import MemorySystem
from memarch.text.genmem.metrics import edit_distance, retrieval_scores
from memarch.text.genmem.roles import function_executor, screened
from memarch.text.genmem.search import AddressSearch
from memarch.text.genmem.settings import LoopSettings
from tests.text.genmem.making import LEVELS, follow_the_support

RECORD = "city: Oslo, day: Monday"
SOFA, LAMP = (0, 0, 0), (1, 0, 0)
CHANGE = Task("my sofa", "Monday", "sofa", RECORD, "revise: sofa by day")
PROBE = Task("the sofa", "Oslo", "sofa", RECORD)
WORDS = ContentIndex(tfidf_similarity, 5)


def copy_the_entry(prompts):
    return [prompt.splitlines()[0] for prompt in prompts]


def do_as_the_feedback_says(prompts):
    return [re.search("Feedback: (.*)", p)[1].replace("none", "retain") for p in prompts]


def shared_words(pairs):
    return [len(set(query.split()) & set(entry.split())) for query, entry in pairs]


@pytest.fixture
def memory(tmp_path):
    with ExitStack() as stack:

        def make(name, index=WORDS, evolver=do_as_the_feedback_says, levels=LEVELS):
            bank = stack.enter_context(Bank(tmp_path / name, levels))
            bank.write(SOFA, Edit("insert", "sofa by city"))
            bank.write(LAMP, Edit("insert", "lamp by city"))
            topics = {SOFA: {"sofa"}, LAMP: {"lamp"}}
            roles = copy_the_entry, evolver, function_executor(follow_the_support)
            settings = LoopSettings(entry_characters=40)
            return MemorySystem(name, bank, topics, index, shared_words, *roles, "exact", settings)

        yield make


def run(memories, tasks, probes=(PROBE, PROBE), train=()):
    stream = Stream([], train, [tasks], [[probe] for probe in probes])
    return [event for memory in memories for event in memory.run(stream)]


def column(events, method, name):
    return [event.get(name) for event in events if event["method"] == method]


def test_a_task_is_scored_before_its_write_and_the_next_one_after(memory):
    memories = [memory("live"), memory("frozen", evolver=None), memory("none", None, None)]
    events = run(memories, [CHANGE, CHANGE], probes=[PROBE, replace(PROBE, answer="Monday")])
    assert column(events, "live", "phase") == ["probe", "stream", "stream", "probe"]
    assert column(events, "live", "correct") == [True, False, True, True]
    assert column(events, "live", "operation") == [None, "revise", "retain", None]
    assert column(events, "live", "edit_distance") == [None, 3 / 12, None, None]
    assert column(events, "frozen", "correct") == [True, False, False, False]
    assert column(events, "none", "support") == [""] * 4
    assert [len(m.bank.history()) for m in memories] == [4, 2, 2]
    assert memories[0].bank.entries() == {SOFA: "sofa by day", LAMP: "lamp by city"}


def test_the_evolver_never_sees_an_answer_or_a_probe(memory):
    asked, cues = [], []

    def similarity(queries, keys):
        cues.extend(queries)
        return tfidf_similarity(queries, keys)

    def evolver(prompts):
        asked.extend(prompts)
        return ["retain"] * len(prompts)

    right, wrong = (Task("my sofa", a, "sofa", RECORD, f"It was {a}!") for a in ("Oslo", "Lima"))
    run([memory("m", ContentIndex(similarity, 5), evolver)], [right, wrong])
    asked = list(dict.fromkeys(asked))
    assert len(asked) == 2
    assert "oslo" not in asked[0].lower()
    assert "lima" not in " ".join([asked[1], *cues]).lower()
    assert PROBE.query not in " ".join(asked)


def test_nothing_can_write_during_a_probe(memory):
    own = memory("m")

    def executor(query, context, support):
        own.bank.write(SOFA, Edit("clear"))

    with pytest.raises(UsageError, match="readonly"):
        run([replace(own, executor=function_executor(executor))], [CHANGE])


def test_hits_follow_what_each_entry_was_written_for(memory):
    def task(topic, feedback=""):
        return Task(f"my {topic}", "Monday", topic, RECORD, feedback)

    own = memory("m")
    overwrite = replace(task("tent", "revise: lamp and tent by day"), query="lamp tent")
    tasks = [task("bed", "insert: bed by day"), task("bed"), overwrite, task("lamp")]
    events = run([own], [*tasks, task("sofa", "clear")])
    assert column(events, "m", "hit_at_1") == [True, False, True, False, False, True, False]
    assert own.bank.entries() == {(0, 0, 1): "bed by day", LAMP: "lamp and tent by day"}


@pytest.mark.parametrize("operation", ["revise", "merge"])
def test_a_task_without_a_topic_takes_no_entry_over(memory, operation):
    task = replace(CHANGE, topic="", feedback=f"{operation}: sofa by day")
    events = run([memory("m")], [task])
    assert column(events, "m", "operation") == [None, operation, None]
    assert column(events, "m", "hit_at_1") == [True, None, True]


def test_an_emptied_bank_and_a_full_one_are_survived(memory):
    feedback = ["clear", "clear", "clear", *["insert: sofa by day"] * 9]
    tasks = [replace(CHANGE, feedback=text) for text in feedback]
    events = run([memory("m", levels=(2, 2, 2))], tasks)
    assert column(events, "m", "reason")[1:-1] == [None, None, "no entry", *[None] * 8, "bank full"]


def test_frozen_keys_keep_finding_a_reworded_entry_and_rebuilt_ones_do_not(memory):
    def embed(texts):
        return np.array(
            [["sofa" in text, 0.5 * ("lamp" in text or "the" in text)] for text in texts]
        )

    similarity, own = embedding_similarity(embed), memory("m")
    own.bank.write(SOFA, Edit("revise", "couch by day"))
    for index, expected in [
        (ContentIndex(similarity, 1, frozen_keys=True), SOFA),
        (ContentIndex(similarity, 1), LAMP),
    ]:
        assert index.candidates(own.bank, ["the sofa"], writing=False) == [[expected]]
    assert WORDS.candidates(own.bank, ["couch", "lamp"], False) == [[SOFA, LAMP], [LAMP, SOFA]]


def test_labelled_keys_are_found_by_their_queries(memory):
    def embed(texts):
        return np.array(
            [[word in text for word in ("by", "couch", "cot")] for text in texts], float
        )

    bank, similarity = memory("m").bank, embedding_similarity(embed)
    index = ContentIndex(similarity, 1, frozen_keys=True, queries={LAMP: ["a couch"]})
    bank.write(bed := index.place(bank, "my cot"), Edit("insert", "bed by day"))
    assert index.candidates(bank, ["couch", "cot"], writing=False) == [[LAMP], [bed]]
    assert index.confidence(bank, ["couch"]) == pytest.approx([0.5**0.5])


@pytest.mark.parametrize(
    ("doubt", "operations", "entries"),
    [
        (0.05, ["insert", "retain", "revise"], ["sofa by day", "bed by day", "lamp by city"]),
        (0, ["revise", "retain", "revise"], ["sofa by day", "lamp by city"]),
    ],
)
def test_a_doubtful_lookup_leads_to_an_insertion_not_an_overwrite(
    memory, doubt, operations, entries
):
    def evolver(prompts):
        """Like a small policy, it cannot tell whether an entry is about the request."""
        found = (re.search("Entry: (.*)\nFeedback: (.*)", prompt).groups() for prompt in prompts)
        return [
            "retain" if rule == "none" else f"{'insert' if entry == 'none' else 'revise'}: {rule}"
            for entry, rule in found
        ]

    def task(topic):
        rule = f"{topic} by day"
        return Task(f"my {topic}", "Monday", topic, RECORD, rule, edit=Edit("revise", rule))

    own = replace(memory("m", evolver=evolver), settings=LoopSettings(doubt=doubt))
    tasks = [
        task("bed"),
        Task("unheard of", "x", context=RECORD),
        replace(task("sofa"), query="sofa city sofa"),
    ]
    events = run([own], tasks, train=[task("sofa"), task("lamp")])
    assert column(events, "m", "operation")[1:-1] == operations
    assert list(own.bank.entries().values()) == entries


def test_a_block_is_asked_in_one_batch_but_for_what_it_changes(memory):
    calls = []

    def retriever(prompts):
        calls.append(len(prompts))
        return copy_the_entry(prompts)

    lamps = [Task(f"lamp {n}", "Oslo", "lamp", RECORD) for n in range(5)]
    own = replace(memory("m"), retriever=remembered(retriever))
    events = run([own], [CHANGE, *lamps, replace(CHANGE, feedback="")])
    assert calls == [1, 6, 1, 1]  # a probe, the block, the revised entry, a probe
    assert column(events, "m", "correct")[1:-1] == [False, *[True] * 6]


def test_the_reranker_decides_among_the_candidates(memory):
    own = memory("m", ContentIndex(lambda cues, keys: np.array([[0.0, 1.0]]), 5))
    assert own.ranked(["the sofa"], writing=False) == [[SOFA, LAMP]]
    assert replace(own, reranker=None).ranked(["the sofa"], writing=False) == [[LAMP, SOFA]]


def test_a_revision_does_not_change_who_finds_a_generated_address(memory, policy):
    own = memory("m", GeneratedIndex(AddressSearch(policy), 5))
    before = own.index.candidates(own.bank, ["my sofa"], writing=False)
    own.bank.write(SOFA, Edit("revise", "something else entirely"))
    fresh = GeneratedIndex(AddressSearch(policy), 5)
    assert fresh.candidates(own.bank, ["my sofa"], writing=False) == before
    assert sorted(before[0]) == [SOFA, LAMP]
    for _ in range(22):
        own.bank.write(fresh.place(own.bank, "my bed"), Edit("insert", "bed"))
    assert len(own.bank.entries()) == policy.space.capacity


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" Revise : by day\n", Edit("revise", "by day")),
        ("Retain.", Edit("retain")),
        ("revise: old", Edit("retain")),
        ("revise:", "malformed"),
        ("clear: it", "malformed"),
        ("retained", "malformed"),
        ("merge: say MONDAY", "holds the answer"),
        ("merge: " + "x" * 17, "too long"),
        (None, "cut off"),
    ],
)
def test_edits_are_screened(reply, expected):
    assert screened(reply, "old", CHANGE, longest=20) == expected


def test_retrieval_scores():
    ranked = [(0, 1, 1), (2, 1, 0), (3, 0, 0), (3, 0, 1), (3, 1, 0), (2, 1, 1)]
    assert retrieval_scores(ranked, [(2, 1, 1)], depth=3) == {
        "candidate_hit": True,
        "hit_at_1": False,
        "hit_at_5": False,
        "prefix_hit_1": True,
        "prefix_hit_2": True,
        "prefix_hit_3": False,
    }
    assert retrieval_scores(ranked, [(3, 1, 0)], depth=3)["hit_at_5"]
    assert not any(retrieval_scores(ranked, [], depth=3).values())


def test_textbook_distances():
    assert edit_distance("kitten", "sitting") == 3 / 7
    assert (edit_distance("", "ab"), edit_distance("ab", "ab")) == (1, 0)
