"""Tasks that are posted, not read from a file. Their columns act as a row's would."""

from rollbook_core.data.rows import BadRowError, ColumnError, Fields
from rollbook_core.data.schemas.attachments import other_media
from rollbook_core.data.schemas.chat import MessageMedia, read_messages
from rollbook_core.data.schemas.context import Prompt
from rollbook_core.data.schemas.numbering import Numbering
from rollbook_core.data.schemas.options import read_template_options, refuse_unusable
from rollbook_core.data.schemas.prompts import with_framing, with_prefill
from rollbook_core.data.schemas.question import with_choices, with_passages
from rollbook_core.data.schemas.row_view import RowView
from rollbook_core.types import Message, Task

_SEND_MEDIA = "send them in `images` or `videos`"


def posted_task(key: str, prompt: Prompt, answer: object, columns: Fields) -> Task:
    """Return the task with its whole prompt, or raise BadRowError. No file is looked at."""
    attached = MessageMedia()
    prompt = prompt if isinstance(prompt, str) else _chat(prompt, attached)
    view = RowView(dict(columns), ())
    # Rewards ask for a posted column by the name that it was sent under.
    as_sent = dict(zip(view.fields, columns, strict=True))
    try:
        read_template_options(view)
        refuse_unusable(view)
        origin = None if answer is None else "answer"
        prompt, _ = with_passages(prompt, view, answer)
        prompt, _, _, answer = with_choices(prompt, view, origin, answer, Numbering())
        prompt = with_framing(prompt, view, attached)
        named = [name for role in ("images", "videos") for name, _ in view.filled(role)]
        named += [name for each in other_media(view, None).values() for name in each]
    except ColumnError as error:
        raise error.with_advice("rename it") from None
    if named:
        raise BadRowError(f"the column `{named[0]}` holds media", f"{_SEND_MEDIA}, or rename it")
    if any(attached.images) or any(attached.videos):
        raise BadRowError("a message holds media", _SEND_MEDIA)
    as_sent.setdefault("answer", "original_answer")
    return Task(key, prompt, answer, {as_sent.get(n, n): v for n, v in view.fields.items()})


def _chat(given: list[Message], attached: MessageMedia) -> list[Message]:
    messages = read_messages(given, attached)
    if not any(each["role"] == "user" and each["content"].strip() for each in messages):
        raise BadRowError("the chat has no message from the user")
    return with_prefill(messages) if messages[-1]["role"] == "assistant" else messages
