"""The answer that ends an episode."""

from rollbook_core.models.replies import final_answer


def find_answer(text: str, schema: str | None) -> str | None:
    """Return the last answer after the reasoning, unless it is empty.

    `schema` is `boxed` or a tag's name, by default `answer`.
    """
    return final_answer(text, schema or "answer") or None
