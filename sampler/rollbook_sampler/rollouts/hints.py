"""Hints that the sampler sees and the learner does not."""

from rollbook_core.types import HINT_TAG, Message


def hints_in(messages: list[Message]) -> list[str]:
    """Return the tag and all after it, from each message up to the user's first."""
    roles = [message["role"] for message in messages]
    opening = messages[: [*roles, "user"].index("user") + 1]
    parts = (message["content"].partition(HINT_TAG) for message in opening)
    return [tag + rest for _, tag, rest in parts if tag]


def without(hints: list[str], messages: list[Message]) -> list[Message]:
    for hint in sorted(hints, key=len, reverse=True):
        messages = [each | {"content": each["content"].replace(hint, "")} for each in messages]
    return messages
