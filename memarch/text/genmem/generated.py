"""A help desk whose filing rules change.

A task is a customer's request with a record of six details. Its topic's rule says which detail is
the answer. A notice can therefore teach a rule without holding any task's answer.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from random import Random

from memarch.errors import UsageError
from memarch.text.genmem.bank import Edit
from memarch.text.genmem.settings import StreamSettings
from memarch.text.genmem.tasks import Experience, Stream, Task
from memarch.text.genmem.words import DETAILS, GOODS, LATER_GOODS, REQUESTS

EVENTS = {"revise": 6, "insert": 2, "merge": 1, "clear": 1}
TRAINING_EVENTS = {"none": 4, "revise": 4, "merge": 1, "clear": 1}
WORDINGS = {"train": slice(0, 12), "stream": slice(12, 16), "probe": slice(16, 18)}
"""Each topic's 18 pairings of a phrasing with a name, shared out so that none is in two parts."""
WITHDRAWN = "The {} rule is withdrawn."
SPARE = 1.25
"""Topics that exist for each one in the first bank; the rest can arrive later."""


@dataclass(frozen=True)
class Topic:
    kind: tuple[str, ...]
    good: tuple[str, ...]
    branch: str
    queries: tuple[str, ...]

    @property
    def id(self) -> str:
        return f"{self.good[0]} {self.kind[0]}{self.branch}"


@dataclass(frozen=True)
class Rule:
    topic: Topic
    detail: str
    text: str
    notice: str = ""
    """Repeated with every task of the topic, once the rule is not the first bank's."""
    also: str = ""
    """Another good that it has been extended to."""


def generate_stream(settings: StreamSettings, seed: int) -> Stream:
    desk = _Desk(settings, Random(seed))
    first = list(desk.rules.values())
    experiences = [Experience(r.topic.id, r.text, f"{r.topic.id} requests") for r in first]
    train = [desk.training_task(r, q) for r in first for q in r.topic.queries[WORDINGS["train"]]]
    blocks, states = [], [dict(desk.rules)]
    for _ in range(settings.blocks):
        blocks.append([desk.next_task() for _ in range(settings.block_tasks)])
        states.append(dict(desk.rules))
    return Stream(experiences, train, blocks, desk.probes(states), chance=1 / len(DETAILS))


class _Desk:
    def __init__(self, settings: StreamSettings, random: Random) -> None:
        self.settings, self.random = settings, random
        topics = self._topics(math.ceil(settings.topics * SPARE))
        self.rules = {topic.id: self._rule(topic) for topic in topics[: settings.topics]}
        self.unused = topics[settings.topics :]

    def training_task(self, rule: Rule, query: str) -> Task:
        """Its notice is imagined: it says nothing about the stream to come."""
        edit: Edit | None
        match self._draw(TRAINING_EVENTS):
            case "revise":
                rule = self._changed(rule.topic, rule.detail)
                feedback, edit = rule.notice, Edit("revise", rule.text)
            case "merge":
                feedback, edit = _extension(rule, self.random.choice(LATER_GOODS))
            case "clear":
                feedback, edit = WITHDRAWN.format(rule.topic.id), Edit("clear")
            case _:
                feedback, edit = "", None
        hint = f"What is the {rule.detail}?"
        return replace(_task(rule, query, self._record(), feedback), hint=hint, edit=edit)

    def next_task(self) -> Task:
        random, rules = self.random, list(self.rules.values())
        event = self._draw(EVENTS) if random.random() < self.settings.drift else "none"
        plain = [rule for rule in rules if not rule.also]
        if event == "insert" and self.unused:
            rule = self._changed(self.unused.pop())
        elif event == "revise" and plain:
            old = random.choice(plain)
            rule = self._changed(old.topic, old.detail)
        elif event == "merge" and plain:
            rule, good = random.choice(plain), random.choice(LATER_GOODS)
            # A good joins one rule of each kind, or a request for it would have two rules.
            if (rule.topic.kind, good) not in {(other.topic.kind, other.also) for other in rules}:
                self.rules[rule.topic.id] = replace(rule, notice="", also=good)
                return self._stream_task(rule, _extension(rule, good)[0])
        elif event == "clear" and len(rules) > self.settings.topics / 2:
            rule = self.rules.pop(random.choice(rules).topic.id)
            return self._stream_task(rule, WITHDRAWN.format(rule.topic.id))
        else:
            # Half the requests return to a topic that has changed, where writing can pay.
            changed = [rule for rule in rules if rule.notice or rule.also]
            rule = random.choice(changed if changed and random.random() < 0.5 else rules)
        self.rules[rule.topic.id] = rule
        return self._stream_task(rule, rule.notice)

    def probes(self, states: list[dict[str, Rule]]) -> list[list[Task]]:
        """Of the topics that last to the end, each once before any is asked twice."""
        topics = [rule.topic for rule in states[-1].values()]
        self.random.shuffle(topics)
        asked = [(t, t.queries[WORDINGS["probe"]][turn]) for turn in (0, 1) for t in topics]
        if self.settings.probes > len(asked):  # repeats would only narrow the intervals
            raise UsageError(
                f"the {len(topics)} topics at the stream's end have two held-out queries each; "
                f"lower stream.probes to {len(asked)}, or raise stream.topics"
            )
        probes: list[list[Task]] = [[] for _ in states]
        for topic, query in asked[: self.settings.probes]:
            record = self._record()
            for time, tasks in enumerate(probes):
                # A topic that has yet to arrive is asked under the rule that it will bring.
                rule = next(state[topic.id] for state in states[time:] if topic.id in state)
                tasks.append(_task(rule, query, record))
        return probes

    def _topics(self, count: int) -> list[Topic]:
        goods = self.random.sample(GOODS, min(math.ceil(count / len(REQUESTS)), len(GOODS)))
        branches = math.ceil(count / (len(goods) * len(REQUESTS)))
        places = [f" at branch {n + 1}" for n in range(branches)] if branches > 1 else [""]
        topics = []
        for kind, good, place in product(REQUESTS, goods, places):
            queries = [phrase.format(name + place) for phrase in REQUESTS[kind] for name in good]
            self.random.shuffle(queries)
            topics.append(Topic(kind, good, place, tuple(queries)))
        self.random.shuffle(topics)
        return topics

    def _rule(self, topic: Topic, unlike: str = "", reworded: bool = False) -> Rule:
        detail = self.random.choice([name for name in DETAILS if name != unlike])
        other = f"{self.random.choice(topic.good[1:])} {topic.kind[1]}{topic.branch}"
        return Rule(topic, detail, f"File {other if reworded else topic.id} requests by {detail}.")

    def _changed(self, topic: Topic, unlike: str = "") -> Rule:
        rule = self._rule(topic, unlike, self.random.random() < self.settings.reworded)
        return replace(rule, notice=f"New rule: {rule.text}")

    def _stream_task(self, rule: Rule, feedback: str) -> Task:
        query = self.random.choice(rule.topic.queries[WORDINGS["stream"]])
        if rule.also:
            phrase = self.random.choice(REQUESTS[rule.topic.kind])
            query = phrase.format(rule.also + rule.topic.branch)
        return _task(rule, query, self._record(), feedback)

    def _record(self) -> dict[str, str]:
        names = self.random.sample(list(DETAILS), len(DETAILS))
        return {name: self.random.choice(DETAILS[name]) for name in names}

    def _draw(self, weights: dict[str, int]) -> str:
        return self.random.choices(list(weights), list(weights.values()))[0]


def _extension(rule: Rule, good: str) -> tuple[str, Edit]:
    text = f"Also for {good} {rule.topic.kind[0]}."
    return f"The {rule.topic.id} rule is extended. {text}", Edit("merge", text)


def _task(rule: Rule, query: str, record: dict[str, str], feedback: str = "") -> Task:
    context = ", ".join(f"{name}: {value}" for name, value in record.items())
    return Task(query, record[rule.detail], rule.topic.id, context, feedback)
