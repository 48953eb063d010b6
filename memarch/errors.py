"""The error that the command line prints as one line, and a helper for its messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

LOG_FORMAT = "memarch: %(message)s"


class UsageError(ValueError):
    """A setting, file or name from the user that cannot be used. The message names the cause."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UsageError:
    choices = sorted(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return UsageError(f"unknown {kind} {name!r}; {hint if choices else 'there are none'}")


def require_at_least(least: float, **values: float) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= least:
            raise UsageError(f"{name} must be at least {least}, got {value!r}")


def require_between(least: float, most: float, **values: float) -> None:
    require_at_least(least, **values)
    for name, value in values.items():
        if value > most:
            raise UsageError(f"{name} must be at most {most:,}, got {value:,}")


def first_line(error: BaseException) -> str:
    """An exception as one line, with its type unless the message is already ours."""
    message = next(iter(str(error).strip().splitlines()), "")
    return message if isinstance(error, UsageError) else f"{type(error).__name__}: {message}"


@contextlib.contextmanager
def needing_packages(user: str) -> Iterator[None]:
    """For late imports, which fail in a checkout that was never installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{user} needs the module {error.name!r}, which is not installed; "
            "`pip install .` in memarch's checkout installs all that it needs"
        ) from error


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """For a user's code that runs before there is a job to record as failed."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{culprit} failed: {first_line(error)}") from error
