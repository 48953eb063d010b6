"""The commands and links of README.md and docs/, which are found by reading the pages.

A command is a line of a `sh` block, or a code span that starts like one. The quick ones run; the
others have their flags parsed and their config resolved. None reaches a model or a server.
"""

import argparse
import configparser
import contextlib
import importlib
import importlib.util
import os
import re
import runpy
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch
from urllib.parse import unquote

import pytest
import torch

from memarch.cli import COMMANDS, main
from memarch.report import publish
from memarch.results import atlas
from memarch.results.records import read_records, write_record
from memarch.sweep.runner import Sweep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
STARTS = ("memarch ", "python -m ", "scripts/", "pytest ", "pip install ", "+experiment=")
PLACEHOLDERS = {
    "DIR": "results",
    "LAYER": "gla",
    "LINE": "2",
    "layer=NAME": "layer=gla",
    "task=NAME": "task=recall",
    "+experiment=NAME": "+experiment=quick",
}
SAVED = {
    "my_layer.py": ("README.md", "python"),
    "my_task.py": ("docs/tasks.md", "python"),
    "conf/experiment/mine.yaml": ("docs/sweeps.md", "yaml"),
}
"""The files that a reader is told to save, each the first block of its language on its page."""
PRESETS = [
    ["run", f"+experiment={path.stem}"] for path in (ROOT / "conf/experiment").glob("*.yaml")
]
QUICK = ("list", "check", "atlas", "compare", "select", "report", "plot")
OTHER_PROGRAMS = ("cd", "export", "git", "source", "wandb")
SMALLER = shlex.split(
    "train.steps=2 task.train_delay=4 task.train_interference=4 task.phases=2 score.episodes=4 "
    "delay=[64,256] interference=0 backend=torch hydra/launcher=basic"
)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def commands_in(text):
    lines = [
        line
        for language, block in FENCE.findall(text)
        for line in block.replace("\\\n", " ").splitlines()
        if language in ("sh", "bash") or (not language and line.startswith(STARTS))
    ]
    spans = re.findall(r"`([^`]+)`", FENCE.sub("", text))
    for line in [*lines, *(span for span in spans if span.startswith(STARTS))]:
        words = shlex.split(line.partition(" > ")[0], comments=True)
        if line.startswith("+experiment="):
            words = ["memarch", "run", *words]
        if words[:3] == ["python", "-m", "memarch"]:
            words = words[2:]
        if words:
            yield tuple(PLACEHOLDERS.get(word, word) for word in words)


def kind_of(command):
    match command:
        case ["memarch", "run" | "evaluate" | "genmem" | "trace-as-state", _, *_]:
            return "run"
        case ["memarch", "list" | "atlas"]:  # alone, any other is only a mention of the command
            return "quick"
        case ["memarch", name, _, *_] if name in QUICK:
            return "quick"
    return "other"


def documented(kind):
    """Each command once, with the first page that shows it. A run's `out` makes no difference."""
    found = {}
    for page in PAGES:
        for command in commands_in(read(page)):
            if kind_of(command) == kind:
                words = (
                    word
                    for word in command
                    if command[1:2] != ("run",) or not word.startswith("out=")
                )
                found.setdefault(tuple(words), page.name)
    assert found
    return found


def faults(check, commands):
    """All that fail, and not just the first. One test for each would repeat its set-up."""
    found = []
    for command, page in commands.items():
        try:
            check(command)
        except (Exception, SystemExit) as error:
            found.append(f"{page}: {shlex.join(command)}: {error!r}")
    return found


def succeeds(*arguments):
    try:
        code = main(list(arguments))
    except SystemExit as exit:
        code = exit.code
    assert not code, f"exit code {code}"


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A directory with the reader's files. What they register is forgotten afterwards."""
    for name, (page, language) in SAVED.items():
        block = next(block for found, block in FENCE.findall(read(page)) if found == language)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(block, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def test_the_readmes_example_and_the_quick_commands_run(reader, monkeypatch, capsys):
    [example] = [b for _, b in FENCE.findall(read("README.md")) if "memarch check" in b]
    steps = checking, preview = list(commands_in(f"```sh\n{example}```"))
    succeeds(*checking[1:])
    with monkeypatch.context() as patches:
        # A shrunk run has no peers in the published atlas, so it gets one of its own.
        shrunk = [*preview[1:], *SMALLER, "+panel=recall"]
        patches.setattr(publish, "_files", lambda *arguments: ())
        peer = [word.replace("=my_memory", "=gated_deltanet") for word in shrunk]
        succeeds(*(word.replace("=mine", "=peer") for word in peer), "atlas=false")
        atlas.update_atlas(table := Path("published/results.csv"), read_records(Path("peer")))
        patches.undo()
        patches.setattr(atlas, "shipped", lambda: table)
        succeeds(*shrunk)
    printed = capsys.readouterr().out
    assert "my_memory keeps the Memory contract" in printed
    assert re.search(r"→ +[\d-]+ +my_memory", printed)
    assert re.search(r"my_memory, at 4KiB\ntask .*\nrecall .* of 2", printed)
    assert Path("mine/report.html").exists() and Path("mine/atlas/ranking.png").exists()

    # The other pages' commands get copies of that run's records, with no pictures and no wandb.
    monkeypatch.setattr(publish, "_files", lambda *arguments: ())
    monkeypatch.setattr("memarch.report.wandb_mirror.log_sweep", lambda *_, **__: None)
    for record in [*read_records(Path("mine")), *read_records(Path("peer"))]:
        own = record.columns["layer"]
        other = ("knn", "default" if own == "my_memory" else "layer.heads=2")
        for layer, variant in [(own, "default"), other]:
            columns = record.columns | {"layer": layer, "variant": variant}
            copy = replace(record, columns=columns, problem=None, job_id=record.job_id + layer)
            write_record(Path("results"), copy)

    def check(command):
        placing = command[1] == "atlas" and len(command) > 2  # drawn once, above
        with patch("memarch.cli.atlas.place") if placing else contextlib.nullcontext():
            succeeds(*command[1:])

    rest = {command: page for command, page in documented("quick").items() if command not in steps}
    assert faults(check, rest) == []
    stale = ["compare results knn gone", "select results flops=1", "report results --gone"]
    assert_each_fails(check, [f"memarch {command}" for command in stale])


def resolves(command):
    """A preset's own jobs are left to tests/sweep/test_run.py, which resolves them."""
    if [*command[1:]] in PRESETS:
        return
    with (
        patch("memarch.cli.run.run_jobs", lambda specs, launcher: Sweep({}, [])),
        patch("memarch.cli.run.launcher_for"),
    ):
        succeeds(*command[1:], *["seed=0"] * any("experiment" in word for word in command))


def test_every_run_resolves(reader):
    assert faults(resolves, documented("run")) == []
    stale = ["+experiment=gone", "-m layer=gla,gone", "+train.gone=1", "--gone", "seed=0,1"]
    stale = [*(f"run {arguments}" for arguments in stale), "genmem out=a gone=1"]
    assert_each_fails(resolves, [f"memarch {words}" for words in (*stale, "trace-as-state task=a")])


class Parsed(BaseException):
    """Ends a benchmark once it has read its flags."""


def parses(command):
    match command:
        case ["memarch"] | ["memarch", "--help" | "--version"]:
            pass
        case ["memarch", name] | ["memarch", name, "--help"]:
            assert name in COMMANDS
        case ["python", "-m", module, *arguments]:
            parse_benchmark(module, arguments)
        case ["pip", "install", *arguments]:
            setup = configparser.ConfigParser()
            setup.read(ROOT / "setup.cfg", encoding="utf-8")
            for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
                assert set(extras.split(",")) <= set(setup["options.extras_require"])
        case [program, *arguments] if program == "pytest" or program.startswith("scripts/"):
            assert program == "pytest" or os.access(ROOT / program, os.X_OK)
            assert all((ROOT / a).exists() for a in arguments if a.startswith("tests/"))
        case [program, *_]:
            assert program in OTHER_PROGRAMS, "this test does not know the program"


def parse_benchmark(module, arguments):
    def parse_and_stop(parser, *_):
        assert parser.parse_known_args(arguments)[1] == []
        raise Parsed

    spec = importlib.util.find_spec(module)
    if spec.submodule_search_locations:
        spec = importlib.util.find_spec(f"{module}.__main__")
    if "parse_args(" not in read(spec.origin):
        assert not arguments
        return
    with patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop), pytest.raises(Parsed):
        runpy.run_path(spec.origin, run_name="__main__")


def test_every_other_command_parses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert faults(parses, documented("other")) == []
    stale = [
        *("memarch gone", "python -m benchmarks.gone", "python -m benchmarks.streaming --gone"),
        *("pip install .[gone]", "scripts/gone", "pytest tests/gone", "gone"),
    ]
    assert_each_fails(parses, stale)


def assert_each_fails(check, lines):
    assert [line for line in lines if not faults(check, {tuple(shlex.split(line)): ""})] == []


def test_commands_are_found_in_blocks_and_spans():
    page = (
        "Run `memarch report\nDIR`, or `+experiment=quick`, on `gla`.\n"
        "```sh\n# why\nmemarch run 'delay=[0,4]' \\\n    seed=1  # how\nmemarch list > page\n```\n"
        "```text\nmemarch prints this\n```\n"
    )
    assert [" ".join(command) for command in commands_in(page)] == [
        *("memarch run delay=[0,4] seed=1", "memarch list"),
        *("memarch report results", "memarch run +experiment=quick"),
    ]


def anchors(page):
    """As GitHub makes them."""
    seen = []
    for heading in re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{slug}-{seen.count(slug)}" if slug in seen else slug
        seen.append(slug)


def links(page):
    """Each relative link or image, as a path and an anchor."""
    prose = re.sub(r"`[^`]+`", "", FENCE.sub("", read(page)))
    for target in re.findall(r'(?:\]\(|src="|href=")([^)"\s]+)', prose):
        if not re.match(r"\w+:", target):
            path, _, anchor = unquote(target).partition("#")
            yield (page.parent / path).resolve() if path else page.resolve(), anchor


def broken_links(page):
    return [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('## A `b`?\n[1](#a-b) [2](page.md#gone) ![3](a.png) <img src="b.png">')
    assert broken_links(page) == ["page.md#gone", "a.png#", "b.png#"]


def test_every_page_and_picture_is_linked():
    linked = {path for page in PAGES for path, _ in links(page) if path != page.resolve()}
    files = [*PAGES[1:], *(ROOT / "docs/images").iterdir()]
    assert [path.name for path in files if path.resolve() not in linked] == []
