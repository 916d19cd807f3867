"""The grammar for a request that demands a tool call, or an answer in a JSON schema.

A model that reasons may still do so first. Then it writes one call or the answer, and stops.
"""

from rollbook_core.errors import GrammarError
from rollbook_core.models.chat_template import QUESTION, REASONING_TAG, SENTINEL, SENTINEL_REPLY
from rollbook_core.models.grammar import Grammar, GrammarWriter
from rollbook_core.models.json_schemas import enforceable
from rollbook_core.models.replies import REASONING_TAGS
from rollbook_core.models.tokenizer import Prompt, Tokenizer
from rollbook_core.types import Message, Schemas
from rollbook_sampler.rollouts.agent.chat import Chat
from rollbook_sampler.tool_parsers.grammars import CallGrammar
from rollbook_storage.db.columns import JsonObject

_CLOSING_TOKENS = 32  # enough for a closing tag, spelled in pieces, and the space after it
_SPACE = r"/[ \n]{1,2}/?"


def is_constrained(request: JsonObject) -> bool:
    return bool(request.get("must_call") or request.get("format"))


def grammar_for(chat: Chat, request: JsonObject, tools: Schemas, prompt: Prompt) -> Grammar:
    tokenizer, writer = chat.tokenizer, GrammarWriter(chat.tokenizer.vocabulary())
    header = tokenizer.channels.begin_answer if tokenizer.channels else ""
    begin_answer = writer.markup("" if prompt.lead.endswith(header) else header)
    replies, answer = [], None if request.get("must_call") else request.get("format")
    if answer:
        strict = answer["strict"]
        value = writer.json(enforceable(answer["schema"], strict=strict), strict=strict)
        replies.append(f"{begin_answer} {value} {_ending(writer, chat, [])}")
    begin_call, end_call = begin_answer, _ending(writer, chat, [QUESTION])
    if chat.format and chat.format == chat.own_format:  # another model's is written as an answer
        begin_call = ""
        if (end := tokenizer.controls.call_end) is not None:
            end_call = f'"\\n"? {writer.end(end)}'
    for function in (each["function"] for each in tools if request["reads_calls"]):
        if function["name"] in (request.get("must_call") or [function["name"]]):
            call = CallGrammar(chat.calls, writer, function).expression(beside_json=bool(answer))
            replies.append(f"{begin_call} {call} {end_call}")
    space = "" if tokenizer.channels else _SPACE
    reasoning = _reasoning(writer, tokenizer, prompt)
    return writer.compile(f"{reasoning} {space} {writer.any_of(replies)}")


def _ending(writer: GrammarWriter, chat: Chat, responses: list[Message]) -> str:
    """Return what the template writes after a reply that these answer, through its stop token."""
    ids = chat.written_reply(SENTINEL_REPLY, responses)
    if ids[-1] not in chat.tokenizer.eos_token_ids:
        raise GrammarError("the model has no token that ends a reply")
    closing = chat.tokenizer.decode(ids[:-1], keep_special=True).partition(SENTINEL)[2]
    return f"({writer.markup(closing)})? {writer.end(int(ids[-1]))}"


def _reasoning(writer: GrammarWriter, tokenizer: Tokenizer, prompt: Prompt) -> str:
    """The prompt may have opened the reasoning, or closed it, or left it to the model."""
    assert tokenizer.template is not None
    if channels := tokenizer.channels:
        opening, closing = channels.begin_reasoning, channels.end_reasoning.strip()
    else:
        opened = REASONING_TAG.match(prompt.lead.lstrip())
        opening = opened[0] if opened else tokenizer.template.reasoning_tag or ""
        closing = REASONING_TAGS.get(opening, "")
    recent = prompt.ids[-_CLOSING_TOKENS:]
    ending = tokenizer.decode(recent[recent >= 0], keep_special=True).rstrip()
    # Harmony's reasoning closes with what ends every prompt: the start of the assistant's message.
    if not closing or (ending.endswith(closing) and not (channels and channels.begin_answer)):
        return ""
    rest = writer.text_until(closing, [closing])
    if prompt.lead:
        return rest if opening.strip() in prompt.lead else ""
    return f"({'' if channels else _SPACE} {writer.markup(opening)} {rest})?"
