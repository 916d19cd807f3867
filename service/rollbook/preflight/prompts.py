"""Trying tasks on the model's chat template before they are stored."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from rollbook.config import Config
from rollbook_core.errors import ConfigError, DataError
from rollbook_core.models.conversations import kwargs_of, split_prefill, tools_of
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Schemas, Task, as_messages

if TYPE_CHECKING:
    from rollbook_core.models.tokenizer import Tokenizer


def load_tokenizer(model: ModelSettings, template_kwargs: Mapping[str, object]) -> "Tokenizer":
    from rollbook_core.models.tokenizer import Tokenizer

    folder, trusted = model_folder(model, weights=False), model.trust_remote_code
    return Tokenizer(folder, trust_remote_code=trusted, template_kwargs=template_kwargs)


def needs_the_template(task: Task) -> bool:
    """Whether a task has parts that many templates lack. Loading one takes a few seconds."""
    if task.columns.get("tools") or task.columns.get("chat_template_kwargs"):
        return True
    messages = () if isinstance(task.prompt, str) else task.prompt
    return any(
        each["role"] == "tool" or each.get("tool_calls") or (each["role"] == "system" and place)
        for place, each in enumerate(messages)
    )


def check_prompts(
    config: Config,
    model: ModelSettings,
    tasks: Iterable[Task],
    say: Callable[[str], None],
    *,
    are_sampled: bool,
) -> None:
    """Refuse what the template would lose, and name the variables that it does not read."""
    run_wide = config.data.chat_template_kwargs
    tokenizer = load_tokenizer(model, run_wide)
    known = tokenizer.template.names if tokenizer.template else set()
    try:
        unread = _unread(run_wide, known)
    except DataError as error:
        raise ConfigError(f"data.{error}.") from None
    shapes = set()
    for task in filter(needs_the_template, tasks):
        messages = as_messages(task.prompt, config.data.system_prompt)
        parts = tuple((each["role"], bool(each.get("tool_calls"))) for each in messages)
        if (shape := (parts, bool(task.columns.get("tools")), *kwargs_of(task))) in shapes:
            continue
        shapes.add(shape)
        try:
            own = tokenizer.with_kwargs(kwargs_of(task))
            unread |= _unread(kwargs_of(task), known)
            # In an episode, Rollbook spells out what the template cannot. A sampler skips and
            # counts a bad row.
            if are_sampled and not (config.sampler.is_multi_turn or config.data.skip_bad_rows):
                before, prefill = split_prefill(messages)
                own.prompt(before, tools_of(task), prefill)
        except DataError as error:
            raise DataError(f"{task.where}: {str(error).rstrip('.')}.") from None
    if unread:
        names = ", ".join(sorted(unread))
        say(f"The model's chat template does not read these chat_template_kwargs: {names}")


def check_call_format(config: Config, model: ModelSettings, tools: Schemas) -> None:
    """Refuse tools for a model whose calls Rollbook cannot read, unless a format is named."""
    if not tools or config.sampler.tool_call_parser:
        return
    from rollbook_sampler.rollouts.agent.chat import Chat

    chat = Chat(load_tokenizer(model, config.data.chat_template_kwargs), None)
    if chat.format is None and chat.has_unread_format:
        raise ConfigError(f"model.name: {config.model.name}'s {chat.why_no_calls}.")


def _unread(kwargs: Mapping[str, object], known: set[str]) -> set[str]:
    """Return the switches that this model lacks. A misspelt one, or lost text, is refused."""
    unread = {name for name, value in kwargs.items() if name not in known and value is not None}
    for name in sorted(unread):
        if name == "documents" and kwargs[name]:
            raise DataError(
                "chat_template_kwargs: the model's chat template does not read `documents`. "
                "To put a column in the prompt, set data.columns.context: documents"
            )
        if close := difflib.get_close_matches(name, known - kwargs.keys(), n=1, cutoff=0.9):
            raise DataError(
                f"chat_template_kwargs: the model's chat template reads {close[0]}, not {name}"
            )
    return unread
