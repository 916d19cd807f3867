"""How a model's replies will be read, as far as its tokenizer and config tell."""

from dataclasses import dataclass

from rollbook_core.errors import ConfigError
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_sampler.rollouts.agent.chat import Chat
from rollbook_sampler.tool_parsers import FormatName


@dataclass(frozen=True)
class ReplyFormats:
    calls: FormatName | None  # the model's own
    reasoning: str | None  # the name of its channels, or the tag that opens it
    stops: dict[int, str]  # each stop token's text, by its id


def reply_formats(tokenizer: Tokenizer) -> ReplyFormats:
    """No weights are read."""
    try:
        calls = Chat(tokenizer, None).own_format
    except ConfigError:  # it has no template for more than one turn
        calls = None
    tag = tokenizer.template.reasoning_tag if tokenizer.template else None
    reasoning = f"{tokenizer.channels.name} channels" if tokenizer.channels else tag
    stops = {each: tokenizer.token_text(each) for each in tokenizer.eos_token_ids}
    return ReplyFormats(calls, reasoning, stops)
