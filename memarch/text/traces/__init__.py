"""Trace as State (arXiv:2609.02702): read a context again, after earlier reasoning about it."""

from memarch.text.traces.method import trace_as_state

__all__ = ["trace_as_state"]
