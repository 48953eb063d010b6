"""What each role is asked, and how its reply is read."""

import re

from memarch.errors import UsageError
from memarch.text.genmem.bank import OPERATIONS, Edit
from memarch.text.genmem.tasks import Task, Trajectory

NOTHING = "none"
# The policy learns its roles from traces. Any other model is told them.
RETRIEVER_BRIEF = (
    "Below is an entry from a memory, and a request. Turn the entry into one short instruction "
    "for whoever handles the request. Reply with the instruction alone, or with the word "
    f"{NOTHING} if the entry is about something else."
)
EVOLVER_BRIEF = (
    "Below is an entry from a memory, and how a request was just handled. Keep the memory useful "
    "for later requests, and store no request's answer. Reply with one of these lines:\n"
    "retain (nothing new was learnt)\n"
    "revise: TEXT (TEXT replaces the entry)\n"
    "merge: TEXT (TEXT is added to the entry)\n"
    "insert: TEXT (the entry is none or about something else, and TEXT becomes a new one)\n"
    "clear (the entry no longer applies)"
)
EDIT = re.compile(rf"({'|'.join(OPERATIONS)})(?:\s*:\s*(.*)|\.?)", re.IGNORECASE | re.DOTALL)

read_address = "Read: {}".format
write_address = "Write: {}".format
entry_address = "Entry: {}".format
recite = "Recite {}".format
describe = "Describe {}".format


def rewrite(query: str, entry: str) -> str:
    return f"Entry: {entry}\nRequest: {query}\nInstruction:"


def execute(task: Task, support: str) -> str:
    return "\n\n".join(filter(None, [task.context, f"Request: {task.query}", support]))


def edit(seen: Trajectory, entry: str | None) -> str:
    return (
        f"Request: {seen.query}\nReply: {seen.response}, {'right' if seen.success else 'wrong'}\n"
        f"Entry: {entry or NOTHING}\nFeedback: {seen.feedback or NOTHING}\nEdit:"
    )


def parse_support(reply: str | None) -> str:
    return "" if not reply or reply.strip(" .\n").lower() == NOTHING else reply.strip()


def parse_edit(reply: str) -> Edit | None:
    """None for anything but one well-formed edit."""
    found = EDIT.fullmatch(reply.strip())
    try:
        return Edit(found[1].lower(), found[2] or "") if found else None
    except UsageError:
        return None
