import json
import shutil
from dataclasses import replace

import pytest
import torch

from memarch.errors import UsageError
from memarch.text.models import ModelSettings, PromptTooLong, Request, open_model
from tests.text import tiny

transformers = pytest.importorskip("transformers")
TEXTS = ["a shared start, and one end", "a shared start, and another, longer end", "éh", "a shared"]


def asking(text, max_tokens=6, **options):
    return Request([{"role": "user", "content": text}], max_tokens, **options)


def opened(folder, cache=None, **settings):
    return open_model(ModelSettings(name=str(folder), **settings), cache)


def save_t5(folder):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        **sizes, **tiny.TOKENS, decoder_start_token_id=256, initializer_factor=5.0
    )
    return tiny.save(folder, transformers.T5ForConditionalGeneration, config, template=None)


@pytest.mark.parametrize("save", [tiny.save_llama, tiny.save_mamba, save_t5, tiny.save_longrope])
def test_a_batch_equals_greedy_decoding_without_a_cache(save, tmp_path):
    model = opened(save(tmp_path))
    requests = [asking(text, 4 + index) for index, text in enumerate(TEXTS)]
    # With the template, these end just before longrope's switch, at it, and just past it.
    requests += [asking(TEXTS[0][:length]) for length in (14, 17, 18, 19)]
    replies = model.generate(requests)
    assert len({reply.text[:3] for reply in replies}) > 1
    for request, reply in zip(requests, replies, strict=True):
        prompt, written = model.prompt(request.messages), []
        while len(written) < request.max_tokens and 257 not in written:
            parts = [prompt, [256, *written]] if save is save_t5 else [prompt + written]
            inputs = zip(("input_ids", "decoder_input_ids"), parts, strict=False)
            output = model.network(**{k: torch.tensor([v]) for k, v in inputs}, use_cache=False)
            written.append(int(output.logits[0, -1].argmax()))
        assert reply.text == model.tokenizer.decode(written, skip_special_tokens=True)
        assert (reply.prompt_tokens, reply.completion_tokens) == (len(prompt), len(written))
        assert reply.finish == ("stop" if 257 in written else "length")


def test_replies_cached_before_longrope_was_kept_apart_are_not_reused(tmp_path):
    folder = tiny.save_longrope(tmp_path / "model")
    earlier = opened(folder, tmp_path / "replies")
    del earlier.identity["rope_switch"]
    earlier.generate([asking("a")])
    assert not opened(folder, tmp_path / "replies").generate([asking("a")])[0].cached


def test_a_prompt_that_mambas_cache_would_garble_is_refused(tmp_path):
    with pytest.raises(UsageError, match="at least 3 tokens"):
        opened(tiny.save_mamba(tmp_path)).generate([asking("ab")])


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(tiny_model):
    requests = [asking(text, temperature=1.0, seed=seed) for text in TEXTS[:2] for seed in range(3)]
    together = opened(tiny_model).generate(requests)
    assert together == opened(tiny_model, batch=1).generate(requests[::-1])[::-1]
    assert len({reply.text for reply in together[:3]}) == 3


def test_a_reply_that_ends_leaves_the_batch_and_changes_no_other(tiny_model):
    requests = [
        asking(t, n, temperature=1.0, seed=n) for t, n in zip(TEXTS, (5, 2, 9, 2), strict=True)
    ]
    model, rows = opened(tiny_model), []
    model.network.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    assert model.generate(requests) == opened(tiny_model, batch=1).generate(requests)
    assert rows == [4] * 2 + [2] * 3 + [1] * 4


def test_samples_follow_the_tempered_distribution():
    from memarch.text.local import Sampler

    logits, count = torch.tensor([0.0, 1.0, 2.0]), 4000
    sampler = Sampler([asking("", temperature=2.0, seed=seed) for seed in range(count)])
    shares = sampler(None, logits.expand(count, -1)).argmax(1).bincount() / count
    four_standard_errors = 4 * 0.5 / count**0.5
    assert (shares - (logits / 2).softmax(0)).abs().max() < four_standard_errors


def test_a_reply_ends_at_the_stop_token_and_splits_off_its_reasoning(tiny_model):
    model = opened(tiny_model)
    written = model.encode("so</think> 4<|end|>more", special=False)
    reply = model.reply(model.encode("<think>\n", special=False), written, 99)
    assert (reply.reasoning, reply.text, reply.finish) == ("so", "4", "stop")
    assert reply.completion_tokens == 13


def test_cached_replies_need_no_weights_until_the_folder_changes(tiny_model, tmp_path):
    folder, requests = shutil.copytree(tiny_model, tmp_path / "model"), [asking("a")]
    (first,) = opened(folder, tmp_path / "replies").generate(requests)
    again = opened(folder, tmp_path / "replies")
    assert again.generate(requests) == [replace(first, cached=True)]
    assert "network" not in vars(again)
    tiny.save_llama(folder)
    assert not opened(folder, tmp_path / "replies").generate(requests)[0].cached


def test_a_prompt_beyond_the_context_is_refused_before_any_is_answered(tmp_path):
    model = opened(tiny.save_llama(tmp_path / "model", context=40), tmp_path / "replies")
    fits = asking("a" * 15)  # with 19 tokens of template and 6 of reply
    with pytest.raises(PromptTooLong, match=r"35 tokens.*up to 6.*40-token"):
        model.generate([fits, asking("a" * 16)])
    assert not (tmp_path / "replies").exists()
    assert model.generate([fits])[0].prompt_tokens == 34


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context": 5000}, "exceeds the 4,096 tokens"),
        ({"dtype": "float23"}, "did you mean 'float32'"),
        ({"device": "gpu"}, "model.device=gpu"),
        ({"batch": 0}, "model.batch must be at least 1"),
    ],
)
def test_a_bad_setting_is_named(tiny_model, settings, cause):
    with pytest.raises(UsageError, match=cause):
        opened(tiny_model, **settings)


def test_a_folder_without_a_whole_model_is_refused(tiny_model, tmp_path):
    with pytest.raises(UsageError, match="no such folder"):
        opened(tmp_path / "absent")
    with pytest.raises(UsageError, match="cannot load the model"):
        opened(tmp_path)
    config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(UsageError, match="lacks weights"):
        opened(config.parent).generate([asking("a")])


def test_logits_that_overflow_stop_the_run_and_are_not_cached(tiny_model, tmp_path):
    model = opened(tiny_model, tmp_path)
    model.network.model.norm.weight.fill_(torch.inf)
    with pytest.raises(UsageError, match="not finite"):
        model.generate([asking("a")])
    assert not list(tmp_path.iterdir())
