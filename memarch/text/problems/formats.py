"""A user's records as problems. Each record's fields say which benchmark it comes from."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from memarch.errors import UsageError
from memarch.files import user_path
from memarch.text.files import read_records
from memarch.text.models import require_extra
from memarch.text.problems import benchmarks, graphwalks
from memarch.text.problems.benchmarks import Scoring
from memarch.text.problems.grading import (
    Choice,
    Classes,
    FreeText,
    Labels,
    NodeSet,
    Prefixed,
    Substrings,
)
from memarch.text.problems.problem import Problem

Record = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant")
QUESTION, ANSWER = ("question", "input", "query"), ("answers", "answer", "outputs", "output")
SPLITS = ("train", "dev", "validation", "test")
# Fields that would change the prompt or the score, were they understood.
FOREIGN = re.compile(
    r"(?i:(option|choice|candidate)s?(_?\w)?)|[A-D]|all_classes|answer_(prefix|keywords)"
)
RULER_QUESTION = re.compile(
    r"^(?:What (?:is|are all) the special magic |Question: Find all variables "
    r"|Question: .*most (?:common|frequently appeared) words)"
    r"|(?<=other words\.\n\n)(?P<any_one>Question:)",
    re.MULTILINE,
)
LISTED_OPTION = re.compile(r"\n ?\([A-D]\) ([^\n]*)")
# QuALITY puts its options between the question and the document.
SCROLLS_INPUT = re.compile(r"\s*(\S[^\n]{0,999}(?:\n+ ?\([A-D]\) [^\n]*)*)\n\n\s*(\S.*)", re.DOTALL)
BRIEFLY = "Reply with the answer alone, in as few words as it takes."
SHORT_REPLY, MRCR_REPLY = 256, 2048


def read_problems(path: str | os.PathLike[str]) -> Iterator[Problem]:
    """A problem's `task` is the file's name, and the subtask if the record states one."""
    held: Problem | None = None
    held_id, file = None, user_path(path).absolute()
    for where, record in read_records(path):
        try:
            problem = _read(record, file)
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from error
        problem = replace(problem, task=_task(record, file, problem.task), name=where)
        # SCROLLS repeats a record for each of its references.
        own_id = record.get("id") if "pid" in record else None
        if held and own_id is not None and (own_id, problem.text) == (held_id, held.text):
            held = replace(held, answers=(*held.answers, *problem.answers))
            continue
        if held:
            yield held
        held, held_id = problem, own_id
    if held:
        yield held


def _task(record: Record, file: Path, subtask: str) -> str:
    """RULER, SCROLLS and BABILong keep each set in a folder, under a name that others share."""
    names = [file.stem]
    if "input" in record and not {"context", "document"} & record.keys():
        if file.stem in SPLITS:
            names = [file.parent.name]
        elif "target" in record and _set_in(file, benchmarks.BABILONG):
            names = [file.parent.name, file.stem]
    return "/".join(dict.fromkeys(filter(None, (*names, subtask))))


def _read(record: Record, file: Path) -> Problem:
    has = {name for name, value in record.items() if value is not None}.issuperset
    dataset = _label(record, "dataset").removesuffix("_e")
    if has({"random_string_to_prepend"}):
        return _mrcr(record)
    if has({"answer_nodes"}) or has({"prompt", "problem_type"}):
        return _graphwalks(record)
    if has({"context", "answer_prefix", "task"}):
        return _split_ruler(record)
    is_longbench = dataset in benchmarks.LONGBENCH or has({"dataset", "language", "length"})
    if has({"context", "answers"}) and "input" in record and is_longbench:
        return _longbench(record, dataset)
    name = _set_in(file, benchmarks.INFINITEBENCH)
    if has({"context", "input", "answer"}) and (name or record.get("options") == []):
        return _infinitebench(record, name)
    if {"context", "document"} & record.keys():
        return _own(record)
    if has({"input", "instructions"}):
        raise UsageError("L-Eval's sets are not read; give context, question and answer")
    if has({"input", "question", "target"}):
        return _babilong(record, _set_in(file, benchmarks.BABILONG))
    if has({"input", "outputs"}):
        return _ruler(record)
    if has({"input"}) and (has({"pid"}) or has({"id", "output"})):
        return _scrolls(record, file)
    raise UsageError(
        f"the fields {', '.join(map(repr, record)) or '(none)'} fit no known format; give context, "
        "question and answer, or a record of a benchmark in docs/problems.md"
    )


def _set_in(file: Path, names: Iterable[str]) -> str:
    """The set that the file's name states, or else its folder's."""
    pattern = re.compile(rf"(?<![a-z\d])({'|'.join(names)})(?![a-z\d])")
    found = pattern.search(file.stem.lower()) or pattern.search(file.parent.name.lower())
    return found[1] if found else ""


def _scoring(benchmark: str, sets: Mapping[str, Scoring | str], name: str) -> Scoring:
    if name not in sets:
        problem = f"{name!r} is none of them" if name else "name the file or its folder after one"
        raise UsageError(
            f"these are {benchmark}'s fields, and each of its sets has its own metric; {problem}: "
            + ", ".join(sets)
        )
    if isinstance(scoring := sets[name], str):
        raise UsageError(f"{benchmark}'s {name} is not read: {scoring}")
    return scoring


def _scored(scoring: Scoring, context: str, question: str, answers: tuple[str, ...]) -> Problem:
    grader, max_tokens, ask = scoring
    try:  # now, and not once the replies have been paid for
        grader.score(grader.parse("0%"), answers)
    except ImportError as error:
        require_extra(str(error.name))
        raise
    except ValueError as error:
        raise UsageError(f"its set's metric cannot read the answer {_shown(answers)}") from error
    return Problem(context, ask.format(question), answers, grader, max_tokens)


def _own(record: Record) -> Problem:
    """A user's own record, or NarrativeQA's, SQuAD's or LongBench v2's."""
    context, question = _text(record, "context", "document"), _text(record, *QUESTION).strip()
    lettered = [f"choice_{c}" for c in ascii_uppercase if record.get(f"choice_{c}") is not None]
    listed = [name for name in ("options", "choices") if record.get(name)][:1]
    unread = (name for name in record if name not in (lettered or listed) and record[name])
    if foreign := next(filter(FOREIGN.fullmatch, unread), None):
        raise UsageError(
            f"the field {foreign!r} belongs to a format that is not read; list any choices in "
            "options, and otherwise remove it"
        )
    if lettered or listed:
        named = (f"choice_{letter}" for letter in ascii_uppercase[: len(lettered)])
        options = [_text(record, name) for name in named] or _texts(record, *listed)
        problem = _choice(context, question, options, record, published=bool(lettered))
    else:
        asked, answers = f"Question: {question}\n{BRIEFLY}", _texts(record, *ANSWER)
        problem = Problem(context, asked, answers, FreeText(), SHORT_REPLY)
    return replace(problem, task=_label(record, "dataset"))


def _choice(
    context: str, question: str, options: Sequence[str], record: Record, published: bool = True
) -> Problem:
    if not 2 <= len(options) <= len(ascii_uppercase):
        raise UsageError(f"a choice needs a list of 2 to 26 options, not {_shown(options)}")
    named = dict(zip(ascii_uppercase, map(str.strip, options), strict=False))
    right: list[str] = []
    for answer in map(str.strip, _texts(record, *ANSWER)):
        by_text = [c for c, text in named.items() if answer in (text, f"({c}) {text}")]
        by_letter = [c for c in named if (answer if by_text else answer.upper()) in (c, f"({c})")]
        # LongBench v2 gives the letter, whatever the options say.
        meant = by_letter if "choice_A" in record and by_letter else by_text or by_letter
        if not meant or not set(by_letter) <= set(meant):
            raise UsageError(
                f"answer must be one option's text or letter, A to {max(named)}; {_shown(answer)} "
                f"is {'both' if meant else 'neither'}"
            )
        right += meant
    lines = "".join(f"({letter}) {text}\n" for letter, text in named.items())
    asked = f"Question: {question}\n{lines}Reply with one letter."
    grader = Choice(tuple(named.values()), scores_cut_off=published)
    return Problem(context, asked, tuple(dict.fromkeys(right)), grader, SHORT_REPLY)


def _longbench(record: Record, name: str) -> Problem:
    scoring = _scoring("LongBench", benchmarks.LONGBENCH, name)
    if isinstance(scoring.grader, Classes):
        grader = replace(scoring.grader, classes=_texts(record, "all_classes"))
        scoring = scoring._replace(grader=grader)
    question = _text(record, "input") if "{}" in scoring.ask else ""
    problem = _scored(scoring, _text(record, "context"), question, _texts(record, "answers"))
    return replace(problem, task=record["dataset"])


def _infinitebench(record: Record, name: str) -> Problem:
    scoring = _scoring("InfiniteBench", benchmarks.INFINITEBENCH, name)
    context = _text(record, "context")
    question = _text(record, "input") if "{}" in scoring.ask else ""
    if isinstance(scoring.grader, Choice) or record.get("options"):
        return _choice(context, question, _texts(record, "options"), record)
    # Its grader ignores a character's other names.
    answers = _texts(record, "answer")[: 1 if name == "longdialogue_qa_eng" else None]
    return _scored(scoring, context, question, answers)


def _babilong(record: Record, name: str) -> Problem:
    question, target = _text(record, "question").strip(), _text(record, "target").strip().lower()
    answers = tuple(target.split(",")) if len(target) > len("n,e") else (target,)
    # Without the set's name, the labels are those of every set that has this answer.
    sets = [benchmarks.BABILONG[name]] if name else benchmarks.BABILONG.values()
    known = {label for labels in sets if set(answers) <= set(labels) for label in labels}
    if not known:
        raise UsageError(
            f"these are BABILong's fields, but {_shown(target)} is no answer of {name or 'it'}; "
            "for other records, give context, question and answer"
        )
    labels = tuple(sorted(label for label in known if label not in question.lower()))
    scoring = Scoring(Labels(labels, scores_cut_off=True), 20, benchmarks.BABI)
    return _scored(scoring, _text(record, "input"), question, answers)


def _scrolls(record: Record, file: Path) -> Problem:
    prompt, start = _text(record, "input"), record.get("query_start_index")
    benchmark, sets = "SCROLLS", benchmarks.SCROLLS
    if start is not None:
        if not (type(start) is int and 0 < start < len(prompt)):
            raise UsageError(f"query_start_index is {_shown(start)}, which is not within input")
        benchmark, sets = "ZeroSCROLLS", benchmarks.ZEROSCROLLS
        context, question = prompt[:start], prompt[start:]
    elif _set_in(file, sets) in ("gov_report", "summ_screen_fd"):
        context, question = prompt, ""
    elif parts := SCROLLS_INPUT.fullmatch(prompt.replace("\r\n", "\n")):
        context, question = parts[2], parts[1]
    else:
        raise UsageError("a SCROLLS input is a question, a blank line and the document")
    name, options = _set_in(file, sets), LISTED_OPTION.findall(question)
    if name == "quality" or (not name and len(options) == 4):
        problem = _choice(context, LISTED_OPTION.sub("", question).strip(), options, record)
        return replace(problem, question=question) if start else problem
    return _scored(_scoring(benchmark, sets, name), context, question, _texts(record, *ANSWER))


def _graphwalks(record: Record) -> Problem:
    prompt = _text(record, "prompt")
    start = prompt.rfind("Operation:")
    if start <= 0:
        raise UsageError("a GraphWalks prompt needs a graph, then 'Operation:' and the question")
    name, nodes = _field(record, "answer_nodes", "answer")
    if not isinstance(nodes, list):
        raise UsageError(f"{name} must be a list of nodes, not {_shown(nodes)}")
    answers = tuple(_scalar(name, node).strip() for node in nodes)
    words = set(prompt.split())  # much quicker to search than the prompt
    if absent := [node for node in answers if node not in words and node not in prompt]:
        raise UsageError(f"{name} holds {absent[0]!r}, which is not in the prompt")
    kind = _label(record, "problem_type")
    return Problem(prompt[:start], prompt[start:], answers, NodeSet(), graphwalks.MAX_TOKENS, kind)


def _mrcr(record: Record) -> Problem:
    _, turns = _field(record, "prompt")
    try:
        turns = json.loads(turns) if isinstance(turns, str) else turns
    except (ValueError, RecursionError) as error:
        raise UsageError(f"an MRCR prompt is a JSON list of chat messages: {error}") from error
    if not isinstance(turns, list) or len(turns) < 2:
        raise UsageError("an MRCR prompt is a list of at least two chat messages")
    for number, turn in enumerate(turns, 1):
        if not (isinstance(turn, dict) and turn.get("role") in ROLES):
            raise UsageError(f"message {number} of prompt needs a role: {', '.join(ROLES)}")
        if not isinstance(turn.get("content"), str):
            raise UsageError(f"message {number} of prompt needs text as its content")
    *context, last = ({"role": turn["role"], "content": turn["content"]} for turn in turns)
    if last["role"] != "user":
        raise UsageError("the last message of prompt must be the user's question")
    prefix, answer = _text(record, "random_string_to_prepend"), _text(record, "answer")
    if not answer.startswith(prefix):
        raise UsageError(f"answer does not start with random_string_to_prepend, {prefix!r}")
    kind = f"{count}_needles" if (count := _label(record, "n_needles")) else ""
    return Problem(context, last["content"], (answer,), Prefixed(prefix), MRCR_REPLY, kind)


def _ruler(record: Record) -> Problem:
    prompt = _text(record, "input")
    # The last one, since variable tracking and common words start with a worked example.
    *_, found = None, *RULER_QUESTION.finditer(prompt)
    if not (found and found.start()):
        raise UsageError(
            "these are RULER's fields, but input has none of its questions; for other prompts, "
            "give context, question and answer"
        )
    start = found.start()
    return _ruler_problem(prompt[:start], prompt[start:], record, bool(found["any_one"]))


def _split_ruler(record: Record) -> Problem:
    """RULER as kvpress's evaluation stores it."""
    if not re.fullmatch(r"niah_\w+|vt|cwe|fwe|qa_\d", kind := _label(record, "task")):
        raise UsageError(f"task {kind!r} is none of RULER's; give its benchmark's own file")
    context, question = _text(record, "context"), _text(record, "question")
    return replace(_ruler_problem(context, question, record, kind.startswith("qa")), task=kind)


def _ruler_problem(context: str, question: str, record: Record, any_one: bool) -> Problem:
    prefix = _label(record, "answer_prefix")
    if not question.rstrip().endswith(prefix.strip()):
        question += ("" if question[-1].isspace() or prefix[0].isspace() else " ") + prefix
    # Above RULER's own limits, since a chat model says the prefix again.
    grader = Substrings(any_one, scores_cut_off=True)
    return Problem(context, question, _texts(record, *ANSWER), grader, SHORT_REPLY)


def _texts(record: Record, *names: str) -> tuple[str, ...]:
    name, value = _field(record, *names)
    value = value.get("text", value) if isinstance(value, dict) else value
    if not (items := value if isinstance(value, list) else [value]):
        raise UsageError(f"{name} is an empty list, so nothing can be graded")
    return tuple(_scalar(name, item) for item in items)


def _field(record: Record, *names: str) -> tuple[str, Any]:
    for name in names:
        if record.get(name) is not None:
            return name, record[name]
    raise UsageError(f"the field {' or '.join(names)} is missing or null")


def _text(record: Record, *names: str) -> str:
    return _scalar(*_field(record, *names))


def _scalar(name: str, value: Any) -> str:
    """NarrativeQA wraps each text in an object, and a spreadsheet turns 1984 into 1984.0."""
    value = value.get("text", value) if isinstance(value, dict) else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int, float) or value != value:
        raise UsageError(f"{name} must be text, not {_shown(value)}")
    if not (text := str(value)).strip():
        raise UsageError(f"{name} is empty")
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{name} holds half of an escaped character, such as \\ud83d alone")
    return text


def _label(record: Record, name: str) -> str:
    return _text(record, name) if str(record.get(name) or "").strip() else ""


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:40]
