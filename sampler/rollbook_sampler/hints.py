"""Hints that the sampler sees and the learner does not."""

from rollbook_core.records import Message

_TAG = "<EXPERIENCE>"


def without_hint(messages: list[Message]) -> list[Message] | None:
    """Return the prompt with its first message cut at the tag; None if it has no hint."""
    first, *rest = messages
    text, found, _ = first["content"].partition(_TAG)
    return [first | {"content": text}, *rest] if found else None
