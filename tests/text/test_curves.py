import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

from memarch.errors import UsageError
from memarch.text.curves import words
from memarch.text.curves.settings import PRESSES, Policy, Trial
from memarch.text.curves.task import TextRecall
from memarch.text.models import ModelSettings, open_model
from tests.text import tiny

transformers = pytest.importorskip("transformers")

from memarch.text.curves.answers import Answerer, Answers  # noqa: E402
from memarch.text.curves.caches import Reader, _tensors, cache_bytes  # noqa: E402
from memarch.text.curves.eviction import Eviction, evicting, make_press  # noqa: E402
from memarch.text.curves.prompts import Prompter, TokenPrompt, choose  # noqa: E402
from memarch.text.curves.scoring import score  # noqa: E402

STATEMENT = re.compile(r"The (\w+) (\w+) lives in (\w+)\.")
CONTEXT, BRANCHES = list(range(30, 130)), [[5, 6, 7], [8], [5, 9]]


def opened(folder, **settings):
    return open_model(ModelSettings(name=str(folder), **settings))


def test_no_word_has_two_roles():
    lists = [value for name, value in vars(words).items() if name.isupper()]
    assert max(Counter(word.lower() for each in lists for word in each).values()) == 1


@pytest.mark.parametrize("interference", [0, 12, 200])
def test_the_text_alone_gives_every_answer(interference):
    task = TextRecall(lookalikes=0.5, corrections=0.25, queries=500)
    task.check_cell(5, interference)
    episode, facts = task.episode(1, 2, 5, interference), 4 + interference
    said = [((adjective, animal), v) for adjective, animal, v in STATEMENT.findall(episode.context)]
    first, last = dict(said[::-1]), dict(said)
    assert (len(last), len(said)) == (facts, facts + facts // 4)
    assert {q.key: q.answer for q in episode.questions} == last
    assert {q.key: q.stale or q.answer for q in episode.questions} == first
    assert sum(first[key] != last[key] for key in last) == facts // 4
    lines = episode.context.splitlines()
    assert [bool(STATEMENT.search(line)) for line in lines[-6:]] == [True] + [False] * 5


@pytest.mark.parametrize(("share", "animals"), [(0, 16), (0.5, 10), (1, 4)])
def test_only_lookalikes_share_a_word(share, animals):
    questions = TextRecall(lookalikes=share, queries=16).episode(0, 0, 0, 12).questions
    assert [len({q.key[word] for q in questions}) for word in (0, 1)] == [16, animals]
    assert any(q.lookalike for q in questions) == (share > 0)


def test_delays_share_an_episode_and_questions_fall_on_every_age():
    task = TextRecall(queries=4)
    short, long = (task.episode(0, 0, delay, 4) for delay in (2, 9))
    assert long.context.startswith(short.context) and long.questions == short.questions
    assert len({task.episode(s, n, 0, 4).context for s in range(3) for n in range(3)}) == 9
    ages = Counter()
    for episode in (task.episode(0, number, 0, 4) for number in range(400)):
        keys = [statement[:2] for statement in STATEMENT.findall(episode.context)]
        ages.update(keys.index(question.key) for question in episode.questions)
    assert all(abs(ages[age] - 200) < 40 for age in range(8))  # four standard deviations


@pytest.mark.parametrize("chat", [False, True])
def test_the_context_holds_nothing_of_the_questions(tiny_model, chat):
    model, episode = opened(tiny_model, chat=chat), TextRecall().episode(0, 0, 1, 0)
    prompt, question = (
        Prompter(model).prompt(episode.context, episode.questions),
        episode.questions[0],
    )
    assert model.tokenizer.decode(prompt.context) == "<|start|>user\n" * chat + episode.context
    name = " ".join(question.key)
    turn = f"Where does the {name} live?<|end|>\n<|start|>assistant\nThe {name} lives in"
    asked = turn if chat else f"As noted above, the {name} lives in"
    assert model.tokenizer.decode(prompt.questions[0]) == asked


def test_every_place_can_be_chosen_when_it_takes_several_tokens(tiny_model):
    values = Prompter(opened(tiny_model)).values

    def spelling(branches):
        wanted = torch.tensor([values[branch[0]][len(branch) - 1] for branch in branches])
        logits = torch.nn.functional.one_hot(wanted, 258).float()
        return logits.index_fill(1, torch.tensor([257]), 9)  # the likeliest token is no place

    prompt = TokenPrompt([], [[index] for index in range(len(values))], values)
    assert choose(prompt, spelling) == list(words.PLACES)


def architecture(name, **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}

    def save(folder):
        config = transformers.AutoConfig.for_model(name, **sizes, **tiny.TOKENS, **options)
        config.initializer_range = 0.3
        return tiny.save(folder, transformers.AutoModelForCausalLM.from_config, config)

    return save


GROUPED = {"num_key_value_heads": 2, "intermediate_size": 32}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}


@pytest.mark.parametrize(
    ("save", "scalars"),
    [
        (tiny.save_llama, 2 * 2 * 2 * 8 * 100),  # layers, key and value, heads, width, tokens
        (architecture("gpt2"), 2 * 2 * 32 * 100),
        (architecture("bloom"), 2 * 2 * 32 * 100),
        (architecture("mistral", sliding_window=16, **GROUPED), 2 * 2 * 2 * 8 * 15),  # 15 tokens
        (tiny.save_mamba, 2 * 32 * (8 + 4)),  # layers, channels, state and convolution
        (architecture("jamba", num_experts=1, **JAMBA, **GROUPED), 2 * 16 * 100 + 64 * (16 + 4)),
    ],
    ids=["llama", "gpt2", "alibi", "window", "mamba", "hybrid"],
)
def test_a_cache_is_measured_and_answers_as_the_whole_text_does(save, scalars, tmp_path):
    reader = Reader(opened(save(tmp_path)))
    cache = reader.read(CONTEXT)
    found = reader.next_logits(cache, len(CONTEXT), BRANCHES)
    # Which layers keep an int64 counter depends on the version of transformers.
    counters = [t for t in _tensors(cache) if t.dtype == torch.int64 and not t.ndim]
    assert cache_bytes(cache) == 4 * scalars + 8 * len(counters)
    for branch, logits in zip(BRANCHES, found, strict=True):
        whole = reader.network(torch.tensor([CONTEXT + branch]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits, whole, atol=1e-4, rtol=0)


def test_half_precision_halves_the_bytes(tiny_model):
    assert cache_bytes(Reader(opened(tiny_model, dtype="bfloat16")).read(CONTEXT)) == 128 * 100


def test_a_model_that_does_not_continue_from_its_cache_is_refused(tiny_model):
    model = opened(tiny_model)

    def restart(_network, arguments, options):
        return arguments, options | {
            "position_ids": torch.arange(options["input_ids"].shape[1])[None]
        }

    model.network.register_forward_pre_hook(restart, with_kwargs=True)
    with pytest.raises(UsageError, match="differs from reading the text whole"):
        Reader(model)


@pytest.mark.parametrize("name", sorted(PRESSES.keys() - {"random"}))
@torch.inference_mode()
def test_one_shared_reading_equals_kvpress_on_its_own(tiny_model, name):
    pytest.importorskip("kvpress")
    reader = Reader(opened(tiny_model))
    network, press = reader.network, make_press(Policy(name, None))
    ours, other = Eviction(press, 75), Eviction(make_press(Policy("knorm", None)), 9)
    with evicting(network, {"other": other, "ours": ours}, seed=0):
        full = reader.read(CONTEXT)
    assert [cache_bytes(cache) // 256 for cache in (full, ours.cache, other.cache)] == [100, 75, 9]
    for branch, logits in zip(BRANCHES, reader.next_logits(ours.cache, 100, BRANCHES), strict=True):
        theirs = transformers.DynamicCache()
        with replace(press, compression_ratio=0.25)(network):
            network.model(torch.tensor([CONTEXT]), past_key_values=theirs)
        positions = torch.arange(100, 100 + len(branch))[None]  # as kvpress's pipeline asks
        output = network(torch.tensor([branch]), past_key_values=theirs, position_ids=positions)
        torch.testing.assert_close(logits, output.logits[0, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", sorted(PRESSES.keys() - {"streaming_llm"}))
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@torch.inference_mode()
def test_a_half_precision_cache_is_ranked_without_ties(tiny_model, name, dtype):
    pytest.importorskip("kvpress")
    reader, press, ranked = (
        Reader(opened(tiny_model, dtype=dtype)),
        make_press(Policy(name, None)),
        [],
    )
    own, eviction = press.score, Eviction(press, 100)
    press.score = lambda *arguments: ranked.append(own(*arguments)) or ranked[-1]
    with evicting(reader.network, {name: eviction}, seed=0):
        full = reader.read([*range(256)])
    assert cache_bytes(eviction.cache) == 128 * 100
    assert {weight.dtype for weight in reader.network.parameters()} == {getattr(torch, dtype)}
    # The sinks and the window are kept anyway, and tie on purpose.
    assert all(len(head[4:-64].unique()) == 188 for scores in ranked for head in scores[0])
    if name == "keydiff":
        keys = full.layers[1].keys[0, 0]
        directions = keys.double() / keys.double().norm(dim=1, keepdim=True)
        unlike = (directions @ directions.mean(0)).argsort()[:100]
        assert torch.equal(eviction.cache.layers[1].keys[0, 0], keys[unlike])


def test_a_question_that_crosses_longropes_switch_is_not_scored(tmp_path):
    pytest.importorskip("kvpress")
    answerer = Answerer(opened(tiny.save_longrope(tmp_path / "model", switch=40)), tmp_path)
    places = [[token] for token in range(64)]
    prompts = [TokenPrompt([*range(tokens)], [[1, 2]], places) for tokens in (37, 38, 40, 41)]
    statuses = [answerer.answers(prompt, Policy("full_cache", None)).status for prompt in prompts]
    assert statuses == ["ok", "not_applicable", "not_applicable", "ok"]


def test_answers_do_not_depend_on_the_other_policies(tiny_model, tmp_path):
    pytest.importorskip("kvpress")
    model, episode = opened(tiny_model), TextRecall().episode(0, 0, 0, 0)
    prompt = Prompter(model).prompt(episode.context, episode.questions)
    policies = [Policy("random", 4096), Policy("random", 9000), Policy("streaming_llm", 1024)]
    policies += [Policy("snapkv", 4096, {"window_size": 2, "kernel_size": 2}), Policy("tova", None)]
    answerer = Answerer(model, tmp_path / "all")
    together = [answerer.answers(prompt, policy, policies) for policy in policies]
    assert [a.status for a in together] == ["ok", "ok", "infeasible", "failed", "ok"]
    assert [a.bytes for a in together] == [4096, 35 * 256, 0, 0, 256 * len(prompt.context)]
    assert together[0].places != together[1].places
    alone = Answerer(model, tmp_path / "one").answers(prompt, policies[1])
    assert alone.places == together[1].places
    assert policies[3].key not in Answerer(model, tmp_path / "all").stored(prompt)


@pytest.mark.parametrize(("reads", "accuracy", "stale"), [("last", 1, 0), ("first", 0.75, 0.25)])
def test_a_known_reader_gets_its_known_score(tiny_model, tmp_path, reads, accuracy, stale):
    pytest.importorskip("kvpress")
    model = opened(tiny_model, chat=False)

    class Dictionary(Answerer):
        def answers(self, prompt, policy, companions=()):
            said = STATEMENT.findall(model.tokenizer.decode(prompt.context))
            known = {(a, b): place for a, b, place in said[:: 1 if reads == "last" else -1]}
            keys = [tuple(model.tokenizer.decode(q).split()[-4:-2]) for q in prompt.questions]
            return Answers(places=[known.get(key, "nowhere") for key in keys])

    trial = Trial(model.settings, TextRecall(corrections=0.25), [3], [4], 5, seed=0, threads=1)
    scores = score(trial, Dictionary(model, tmp_path), Policy("full_cache", None), [], int)
    expected = {"accuracy": accuracy, "error_stale": stale, "recall_corrected": accuracy == 1}
    expected |= {"queries": 40, "no_memory": 0, "error_other_key": 0, "error_neither": 0}
    assert {name: scores.rows[0][name] for name in expected} == expected
