import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
import urllib.request
from collections import Counter
from dataclasses import replace
from email.utils import formatdate

import pytest

from memarch.errors import UsageError
from memarch.text.models import (
    ModelSettings,
    PromptTooLong,
    Reply,
    Request,
    TransportError,
    open_model,
)
from tests.text.servers import completion, echo, serving

pytest.importorskip("httpx")
KEY = "sk-made/up-0123456789"
MODERATION = {
    "error": {"code": 403, "metadata": {"reasons": ["x"], "flagged_input": "context size"}}
}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("memarch.text.endpoint.FIRST_PAUSE", 0.001)
    monkeypatch.setenv("TEST_KEY", KEY)
    with serving() as running:
        yield running


def connect(server, cache=None, **settings):
    return open_model(ModelSettings(name="m", endpoint=server.url, **settings), cache)


def asking(*texts, max_tokens=5, **options):
    return [Request([{"role": "user", "content": text}], max_tokens, **options) for text in texts]


def test_requests_overlap_up_to_the_limit_and_keep_their_order(server):
    together, inside, most = threading.Barrier(3, timeout=20), [], []

    def answer(body):
        inside.append(body)
        together.wait()
        time.sleep(0.05)
        most.append(len(inside))
        inside.remove(body)
        return echo(body)

    server.answer = answer
    replies = connect(server, concurrency=3).generate(asking(*"abcdef", temperature=0.7, seed=4))
    assert replies == [Reply(letter, "", "stop", 11, 3) for letter in "ABCDEF"]
    assert max(most) == 3
    sent = {"model": "m", "max_tokens": 5, "temperature": 0.7, "seed": 4}
    assert sent.items() <= server.seen[0].items()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((429, {"error": {"message": "slow down"}}), "429.*slow down"),
        ((500, "oops"), "500: oops"),
        ((200, ""), "not a chat completion"),
        ((200, "<html>"), "not a chat completion: <html>"),
        ((200, {"choices": []}), "not a chat completion"),
        ((200, {"error": {"code": 502, "message": "down"}}), "status 502.*down"),
        ((200, {"error": "overloaded"}), "status 500.*overloaded"),
        ((200, {"choices": [{"message": {"content": "ha"}, "error": {"code": 429}}]}), "429"),
        (completion(None, finish=None), "an empty reply"),
        (completion("half", finish="abort"), "abort"),
        (completion("half", finish="network_error"), "network_error"),
        (None, "the connection failed"),
        ("hang", "within model.timeout"),
    ],
)
def test_a_fault_is_retried_and_never_becomes_a_reply(server, tmp_path, fault, cause):
    hangs = fault == "hang"
    fault = (lambda body: server.closing.wait() and None) if hangs else fault
    model = connect(server, tmp_path, retries=1, timeout=0.5 if hangs else 20)
    server.script = [fault] * 3
    with pytest.raises(TransportError, match=f"2 attempts: .*{cause}"):
        model.generate(asking("a"))
    assert not list(tmp_path.iterdir())
    assert model.generate(asking("a"))[0].text == "A"
    assert len(server.seen) == 4


def test_an_empty_reply_is_the_models_only_if_every_attempt_gives_it(server, tmp_path, caplog):
    server.script = [completion("", usage=(11, 0))] * 3
    model = connect(server, tmp_path, retries=1)
    assert model.generate(asking("a"))[0].text == ""
    assert "only empty replies" in caplog.text
    assert model.generate(asking("a"))[0].text == "A"


@pytest.mark.parametrize("form", ["seconds", "milliseconds", "date"])
def test_retry_after_is_obeyed(server, form):
    due = int(time.time()) + 2 if form == "date" else time.time() + 0.4
    header = {
        "seconds": ("retry-after", "0.4"),
        "milliseconds": ("retry-after-ms", "400"),
        "date": ("retry-after", formatdate(due, usegmt=True)),
    }[form]
    times, steps = [], [(429, "", header), completion("late")]
    server.answer = lambda body: times.append(time.time()) or steps.pop(0)
    connect(server).generate(asking("a"))
    assert times[1] >= max(due, times[0] + 0.4 * (form != "date"))


@pytest.mark.parametrize(
    "value", ["soon", "-1", "Wed, 21 Oct 2015 07:28:00 GMT", "1 Jan 99999 0:0"]
)
def test_a_useless_retry_after_is_ignored(server, value):
    server.script = [(503, "", ("retry-after", value))]
    assert connect(server).generate(asking("a"))[0].text == "A"


@pytest.mark.parametrize(
    ("status", "complaint"),
    [
        (400, "Unsupported parameter: '{}' is not supported with this model."),
        (400, "Invalid JSON payload received. Unknown name '{}': Cannot find field."),
        (422, "body.{}: Extra inputs are not permitted"),
    ],
)
@pytest.mark.parametrize("rejected", [{"temperature"}, {"seed"}, {"temperature", "seed"}])
def test_what_a_server_rejects_is_left_out_only_on_request(
    server, tmp_path, status, complaint, rejected
):
    def answer(body):
        named = sorted(rejected & body.keys())
        return (status, {"error": complaint.format(named[0])}) if named else echo(body)

    server.answer = answer
    with pytest.raises(UsageError, match=f"give model.send_{min(rejected)}=false"):
        connect(server, tmp_path).generate(asking("a"))
    model = connect(server, tmp_path, **{f"send_{name}": False for name in rejected})
    assert model.generate(asking("a"))[0].text == "A"
    assert {"temperature", "seed"} - server.seen[-1].keys() == rejected
    assert set(model.identity["left_out"]) == rejected
    server.answer = echo
    assert not connect(server, tmp_path).generate(asking("a"))[0].cached


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((400, {"error": {"message": "temperature must be at most 2"}}), "at most 2"),
        ((403, {"error": {"message": "This key is disabled"}}), "refuses access"),
        ((200, {"error": {"code": 401, "message": "No such user"}}), "refuses access"),
        ((200, {"error": {"code": 402, "message": "Add credits"}}), "402.*Add credits"),
        ((200, {"error": {"type": "invalid_request_error"}}), "refuses a request"),
        ((200, {"error": {"code": 400, "message": "maximum context length"}}), "does not fit"),
    ],
)
def test_an_error_that_no_retry_would_cure_stops_the_run_at_once(server, answer, cause):
    server.answer = answer
    with pytest.raises(UsageError, match=cause):
        connect(server).generate(asking("a"))
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (completion("4", reasoning_content="2+2"), ("4", "2+2", "stop")),
        (completion("4", reasoning="2+2"), ("4", "2+2", "stop")),
        (completion("\n\n4", reasoning="2+2"), ("4", "2+2", "stop")),
        (completion("4", "model_length"), ("4", "", "length")),
        (completion("4", "sensitive"), ("4", "", "filtered")),
        (completion("<think>2+2</think>\n4"), ("4", "2+2", "stop")),
        (completion("<think>2+", "length"), ("", "2+", "length")),
        (completion(None, "length", reasoning="2+"), ("", "2+", "length")),
        (completion([{"type": "text", "text": "4"}]), ("4", "", "stop")),
        (completion("", usage=(11, 1)), ("", "", "stop")),
        (completion(None, "content_filter"), ("", "", "filtered")),
        (completion(None, refusal="no"), ("", "", "filtered")),
        ((400, {"error": {"code": "content_filter"}}), ("", "", "filtered")),
        ((403, MODERATION), ("", "", "filtered")),
        ((200, MODERATION), ("", "", "filtered")),
    ],
)
def test_what_the_model_did_is_a_reply(server, answer, expected):
    server.script = [answer]
    (reply,) = connect(server).generate(asking("a"))
    assert (reply.text, reply.reasoning, reply.finish) == expected


def test_missing_usage_is_estimated_with_one_warning(server, caplog):
    server.answer = completion("12345678", usage=None)
    replies = connect(server).generate(asking("a" * 40, "b" * 40))
    assert [(r.prompt_tokens, r.completion_tokens) for r in replies] == [(10, 2)] * 2
    assert caplog.text.count("reports no token usage") == 1


def test_the_limit_is_renamed_for_a_server_that_asks(server):
    refusal = (400, {"error": {"message": "Use 'max_completion_tokens' instead."}})
    server.answer = lambda body: refusal if "max_tokens" in body else echo(body)
    connect(server, concurrency=1, retries=0).generate(asking("a", "b"))
    assert [body.get("max_completion_tokens") for body in server.seen] == [None, 5, 5]


def test_the_cache_answers_only_the_same_request(server, tmp_path):
    (first,) = asking("a")
    connect(server, tmp_path).generate([first, first])
    assert connect(server, tmp_path, retries=0).generate([first])[0].cached
    assert len(server.seen) == 1
    changes = [{"seed": 1}, {"temperature": 1}, {"max_tokens": 6}]
    connect(server, tmp_path).generate([replace(first, **change) for change in changes])
    open_model(ModelSettings(name="other", endpoint=server.url), tmp_path).generate([first])
    assert len(server.seen) == 5
    for path in tmp_path.iterdir():
        path.write_text('{"text": "cut')
    assert connect(server, tmp_path).generate([first])[0].text == "A"


def test_a_failure_keeps_what_is_in_flight_and_sends_no_more(server, tmp_path):
    both = threading.Barrier(2, timeout=20)

    def answer(body):
        both.wait()
        if body["messages"][0]["content"] == "a":
            return 400, "bad"
        time.sleep(0.5)
        return echo(body)

    server.answer = answer
    with pytest.raises(UsageError, match="400: bad"):
        connect(server, tmp_path, concurrency=2).generate(asking(*"abcdef"))
    assert len(server.seen) == 2
    assert connect(server, tmp_path).generate(asking("b"))[0].cached


def test_a_killed_run_resumes_without_paying_twice(server, tmp_path):
    script = f"""
from pathlib import Path
from memarch.text.models import ModelSettings, Request, open_model
settings = ModelSettings(name="m", endpoint={server.url!r}, concurrency=1)
requests = [Request([dict(role="user", content=text)], 5) for text in "abcdef"]
open_model(settings, Path({str(tmp_path)!r})).generate(requests)
"""
    server.script = [echo] * 3 + [lambda body: process.kill()]
    process = subprocess.Popen([sys.executable, "-c", script])
    assert process.wait(120) != 0
    replies = connect(server, tmp_path).generate(asking(*"abcdef"))
    assert [reply.text for reply in replies] == list("ABCDEF")
    assert [reply.cached for reply in replies] == [True] * 3 + [False] * 3
    asked = Counter(body["messages"][0]["content"] for body in server.seen)
    assert asked == Counter("abcddef")  # d was never answered


def test_a_long_prompt_is_refused_before_anything_is_sent(server):
    with pytest.raises(PromptTooLong, match=r"96 tokens.*100-token.*an estimate"):
        connect(server, context=100).generate(asking("a", "word" * 96))
    assert not server.seen


def test_a_tokenizer_counts_the_prompt_with_its_template(server, tiny_model):
    model = connect(server, context=34, tokenizer=str(tiny_model))
    model.check_fits(*asking("a" * 10))  # 19 tokens of template, and 5 of reply
    with pytest.raises(PromptTooLong, match="30 tokens"):
        model.check_fits(*asking("a" * 11))


@pytest.mark.parametrize(
    "answer",
    [(400, {"error": {"code": "context_length_exceeded"}}), completion("cut", usage=(20, 1))],
)
def test_a_server_that_refuses_or_cuts_a_prompt_is_not_scored(server, tmp_path, answer):
    server.answer = answer
    with pytest.raises(PromptTooLong):
        connect(server, tmp_path).generate(asking("word " * 100))
    assert len(server.seen) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("status", [200, 400, 401, 500])
def test_a_key_goes_to_the_server_and_nowhere_else(server, tmp_path, caplog, capfd, status):
    caplog.set_level(logging.DEBUG)
    quoting = status, json.dumps({"error": {"message": f"bad key {KEY}"}}).replace("/", "\\/")
    server.answer = completion(KEY, reasoning=KEY) if status == 200 else quoting
    model = connect(server, tmp_path, api_key_env="TEST_KEY", retries=0)
    try:
        shown = repr(model.generate(asking("a")))
    except (UsageError, TransportError) as error:
        shown = "".join(traceback.format_exception(error))
    assert server.keys == [f"Bearer {KEY}"]
    assert ("[key]" if status != 401 else "model.api_key_env") in shown
    files = [path.read_text() for path in tmp_path.iterdir()]
    for text in (shown, caplog.text, *capfd.readouterr(), repr(model.identity), *files):
        assert KEY[-10:] not in text


@pytest.mark.parametrize(("variable", "sent"), [(None, "none"), ("TEST_KEY", KEY)])
def test_nothing_from_the_environment_is_sent_but_the_named_key(
    server, monkeypatch, tmp_path, variable, sent
):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\nX-Team: private")
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login private password private")
    monkeypatch.setenv("HOME", str(tmp_path))
    connect(server, api_key_env=variable).generate(asking("a"))
    assert server.keys == [f"Bearer {sent}"]
    assert "private" not in f"{server.headers}{server.seen}"


def test_a_redirect_to_another_server_does_not_carry_the_key(server):
    with serving() as other:
        server.answer = 307, "", ("location", f"{other.url}/chat/completions")
        connect(server, api_key_env="TEST_KEY").generate(asking("a"))
    assert other.keys == [None]


def test_a_misplaced_key_is_refused_and_not_repeated(server, monkeypatch):
    monkeypatch.setenv("BROKEN_KEY", f"{KEY}\n{KEY}")
    for settings, cause in [
        ({"endpoint": server.url, "api_key_env": KEY}, "the variable's name, not the key"),
        ({"endpoint": server.url, "api_key_env": "BROKEN_KEY"}, "a line break"),
        ({"endpoint": f"{server.url}?key={KEY}"}, "no user, password or query"),
        ({"endpoint": server.url.replace("//", f"//me:{KEY[-10:]}@")}, "no user, password"),
        ({"endpoint": KEY}, "must be a URL"),
        ({"api_key_env": KEY}, "need model.endpoint"),
        ({"send_seed": False}, "need model.endpoint"),
    ]:
        with pytest.raises(UsageError, match=cause) as refusal:
            open_model(ModelSettings(**settings))
        assert KEY[-10:] not in str(refusal.value)


@pytest.mark.slow
def test_transformers_serve_gives_the_local_models_replies(tiny_model, tmp_path):
    pytest.importorskip("fastapi")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = [sys.executable, "-m", "transformers.cli.transformers", "serve"]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    process = subprocess.Popen([*program, *options], env=offline)
    name, requests = str(tiny_model), asking("one", "the second", "and a third", max_tokens=12)
    url = f"http://127.0.0.1:{port}"
    settings = ModelSettings(name, f"{url}/v1", tokenizer=name, concurrency=1, timeout=120)
    try:
        deadline = time.monotonic() + 180
        while not answers(f"{url}/health"):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.5)
        served = open_model(settings, tmp_path).generate(requests)
    finally:
        process.kill()
        process.wait()
    local = open_model(ModelSettings(name)).generate(requests)
    assert len({reply.text for reply in local}) == 3
    for theirs, ours in zip(served, local, strict=True):
        assert (theirs.text, theirs.prompt_tokens) == (ours.text, ours.prompt_tokens)
    again = open_model(settings, tmp_path).generate(requests)  # the server is gone
    assert again == [replace(reply, cached=True) for reply in served]


def answers(url):
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False
