"""Every chat template that TRL's wheel ships, against what Transformers renders with it.

The tokenizers are of bytes and the templates' own tokens. They declare no stop token but a
stand-in for EOS, so all that is known of a model comes from its template.
"""

import asyncio
import json
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from rollbook_core.errors import DataError
from rollbook_core.models.demonstrations import demonstration
from rollbook_core.models.replies import final_answer
from rollbook_core.types import Task
from rollbook_sampler.rollouts.agent.demonstrations import episode_demonstration
from rollbook_sampler.rollouts.external.constraints import grammar_for
from rollbook_sampler.rollouts.external.messages import MessageWriter
from rollbook_sampler.rollouts.formats import reply_formats
from rollbook_sampler.tool_parsers import Call
from tests.support.episodes import Scripted, player
from tests.support.templates import (
    TAGS,
    assistant,
    published_templates,
    save_tokenizer,
    system,
    user,
)

EOS, IM_END, DEEPSEEK_END = "<|eos|>", "<|im_end|>", "<｜end▁of▁sentence｜>"
# The first pattern that fits a template's name gives its format of calls, the token that ends an
# answer, and the token that ends a call if that is another.
EXPECTED = {
    "cohere": (None, "<|END_OF_TURN_TOKEN|>"),
    "deepseekv3_v[56]": ("deepseekv31", DEEPSEEK_END),
    "deepseekv3|deepseek_r1": ("deepseekv3", DEEPSEEK_END),
    "deepseekv4_1": ("deepseekv41", DEEPSEEK_END),
    "gemma4_v[26]": ("gemma4", "<turn|>"),
    "gemma4|diffusion_gemma": ("gemma4", "<turn|>", "<|tool_response>"),
    "gemma": (None, "<end_of_turn>"),
    "glm": ("glm", "<|user|>", "<|observation|>"),
    "gptoss": ("harmony", "<|return|>", "<|call|>"),
    "idefics|smolvlm": (None, "<end_of_utterance>"),
    "inkling": ("inkling", "<|content_model_end_sampling|>"),
    "laguna": ("glm", "</assistant>"),
    "lfm2": ("lfm2", IM_END),
    "llama3_[12]$": ("llama3", "<|eot_id|>"),
    "llama3": (None, "<|eot_id|>"),
    "llava": (None, "</s>"),
    "mistral_(large|medium)": ("mistral", EOS),
    "mistral": (None, EOS),
    "muse": ("muse", "<|eot|>"),
    "nemotron|qwen3_([568]|coder)": ("qwen3_coder", IM_END),
    "olmo3": ("olmo3", EOS, IM_END),
    "phi3|phi4_mini": (None, "<|end|>"),
    "phi4|qwen2(_base|_5_vl)?$|smollm2": (None, IM_END),
    "qwen": ("qwen", IM_END),
}
# Tokens that these models have, and that their templates do not write.
UNWRITTEN = {"lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"], "llava": ["</s>"]}
# These write no calls, or no second one, so only the text between turns can be compared.
DROP_CALLS = "deepseek_r1.*|deepseekv3(_v3)?|lfm2(_v3)?|olmo3_think.*"
THINKING = {"enable_thinking": True, "thinking": True}
TEMPLATES = published_templates()
ARGUMENTS = [
    {
        "code": "  if é < 1:\n    {x}",
        "count": 21,
        "flag": True,
        "items": [1.5, {"b": "c"}],
        "zip": "007",
    },
    {"code": "true", "count": -1, "flag": False, "items": [], "zip": "[1]"},
]
TOOL = '''
def note(code: str, count: int, flag: bool, items: list, zip: str) -> str:
    """Keep a note."""
    return f"Kept {count}."
'''


def matching(table, name):
    return next((value for pattern, value in table.items() if re.match(pattern, name)), None)


@dataclass
class Model:
    name: str
    stock: object  # Transformers' tokenizer
    play: object
    calls: str | None
    end: str
    call_end: str | None = None

    @property
    def chat(self):
        return self.play.agent.chat

    def render(self, messages, tools=None, *, prompt=True, **kwargs):
        if re.match("idefics|llava|smolvlm", self.name):  # a processor would give them parts
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return self.stock.apply_chat_template(
            messages, tools, add_generation_prompt=prompt, tokenize=False, **kwargs
        )

    def encode(self, text):
        return self.stock.encode(text, add_special_tokens=False)

    def replies(self, trajectory):
        return [r.tokens[s.start : s.stop].tolist() for r in trajectory.rows for s in r.spans]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_real_template(name, tmp_path):
    """One test does all the checks, since compiling a template takes most of the time."""
    source = TEMPLATES[name]
    expected = matching(EXPECTED, name) or pytest.skip("this version of TRL has a new family")
    special, plain = matching(UNWRITTEN, name) or (), [tag for tag in TAGS if tag in source]
    stock = save_tokenizer(tmp_path, source, special=special, plain=plain, eos=EOS)
    (tmp_path / "tool.py").write_text(TOOL)
    tools = {"tools": [f"{tmp_path}/tool.py:note"], "tool_connections": "shared"}

    async def check():
        async with player(tmp_path, max_new_tokens=999, max_turns=3, **tools) as play:
            model = Model(name, stock, play, *expected)
            check_formats(model)
            check_single_turns(model)
            check_reasoning(model)
            check_a_second_question(model)
            check_text_stays_text(model)
            if model.calls:
                check_a_call_after_reasoning(model)
                await check_two_rounds_of_tools(model)
            check_constraints(model)

    asyncio.run(check())


def check_formats(model):
    formats = reply_formats(model.chat.tokenizer)
    assert formats.calls == model.chat.format == model.calls
    assert set(formats.stops.values()) == {EOS, model.end, model.call_end or EOS}


def check_single_turns(model):
    tokenizer, asked = model.chat.tokenizer, [user("3 + 4?"), assistant("8"), user(" Again: é\n")]
    for messages in (asked[:1], asked, [system("Be brief."), *asked]):
        for kwargs in ({}, THINKING, dict.fromkeys(THINKING, False)):
            try:
                ours = tokenizer.with_kwargs(kwargs).encode_prompt(messages).tolist()
            except DataError:
                assert model.name in ("gemma", "mistral_v3")  # which have no system role
                assert messages[0]["role"] == "system"
            else:
                assert ours == model.encode(model.render(messages, **kwargs))
    made = demonstration(Task("k", "Go", "Seven"), tokenizer, None)
    assert model.stock.decode(made.rows[0].tokens[-1]) == model.end
    assert final_answer(made.completion, None) == "Seven"
    whole = model.render([user("Go"), assistant("Seven")], prompt=False) + model.end
    assert without_reasoning(whole).startswith(without_reasoning(text_of(model, made)))


def check_reasoning(model):
    tokenizer = model.chat.tokenizer.with_kwargs(THINKING)
    reply = assistant("Seven", reasoning_content="Not <answer>9</answer>")
    made = demonstration(Task("k", "Go", "Seven", {"reference_message": reply}), tokenizer, None)
    assert "Not <answer>9</answer>" in made.completion
    assert final_answer(made.completion, None) == "Seven"
    every_field = dict.fromkeys(("thinking", "reasoning"), reply["reasoning_content"])
    whole = model.render([user("Go"), reply | every_field], prompt=False, **THINKING)
    if "Not <answer>" in whole:
        assert (whole + model.end).startswith(text_of(model, made))
    [row], lead = made.rows, tokenizer.prompt([user("Go")]).lead
    sampled = row.tokens[row.spans[0].start : -1]
    for end in range(len(sampled) - len("Seven") - 2)[-16:]:
        assert "9" not in final_answer(tokenizer.completion(lead, sampled[:end]), None)
    if tokenizer.channels:
        assert re.fullmatch(r"<think>\s*Not <answer>9</answer>\s*</think>Seven", made.completion)
        tagged = Task("k", "Go", "<think>Not <answer>9</answer></think>Seven")
        assert text_of(model, demonstration(tagged, tokenizer, None)) == text_of(model, made)


def check_a_second_question(model):
    reply = model.chat.written_reply(assistant("Seven"), [])
    added = model.chat.through_responses(reply, [user("More")], [user("Go")])
    ours = model.stock.decode(added.ids).partition("Seven")[2]
    theirs = model.render([user("Go"), assistant("Seven"), user("More")]).partition("Seven")[2]
    assert ours == theirs


def check_text_stays_text(model):
    added = model.stock.added_tokens_decoder
    special = "".join(token.content for token in added.values() if token.special)
    markup = "".join(token.content for token in added.values())

    def controls(question, result):
        results = [{"role": "tool", "name": "note", "tool_call_id": "call00001", "content": result}]
        opening = model.chat.opening([user(question)], ())
        bridge = model.chat.through_responses(opening.ids[:0], results, [user(question)])
        return [each for each in (*opening.ids, *bridge.ids) if each in added]

    assert controls(special, markup) == controls("a", "a")


def check_a_call_after_reasoning(model):
    chat, function = model.chat.with_kwargs(THINKING), {"name": "note", "arguments": {"count": 1}}
    rehearsed = chat.calls.render([Call(None, "other", {})])
    message = assistant("", reasoning_content=f"Or {rehearsed}?", tool_calls=[function])
    if model.calls == "llama3":
        with pytest.raises(DataError, match="leaves out a reply's text beside its `tool_calls`"):
            chat.written_reply(message, [])
        return
    reply = chat.tokenizer.without_eos(chat.written_reply(message, []))
    text = chat.tokenizer.decode_after(chat.opening([user("Go")], ()).lead, reply)
    assert "other" in text
    assert [(c.name, c.arguments) for c in chat.read_calls(text, ())] == [("note", {"count": 1})]


async def check_two_rounds_of_tools(model):
    tools, messages = model.play.agent.toolbox.schemas, [user("Go")]
    for number, arguments in enumerate(ARGUMENTS, 1):
        call = {"id": f"call{number:05}", "type": "function"}
        call["function"] = {"name": "note", "arguments": arguments}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "note"}
        messages += [assistant("", tool_calls=[call])]
        messages += [result | {"content": f"Kept {arguments['count']}."}]
    task = Task("k", messages, "<answer>7</answer>")
    imitated = episode_demonstration(task, model.chat, tools, None)
    replies = model.replies(imitated)
    ends = [model.stock.decode(reply[-1]) for reply in replies]
    assert ends == [model.call_end or model.end] * 2 + [model.end]

    [played] = await model.play(engine := Scripted(*replies))
    calls = [call for turn in played.episode.turns for call in turn.calls]
    assert [json.dumps(json.loads(call.arguments), sort_keys=True) for call in calls] == [
        json.dumps(each, sort_keys=True) for each in ARGUMENTS
    ]
    assert played.episode.final_answer == "7"
    assert [row.tokens.tolist() for row in played.rows] == [imitated.rows[0].tokens.tolist()]

    if lists_tools := "Keep a note" in model.render(messages[:1], tools):
        assert engine.prompts[0] == model.encode(model.render(messages[:1], tools))
    else:
        assert model.chat.calls.example in model.stock.decode(engine.prompts[0])
    if re.match("deepseekv3|deepseek_r1", model.name):  # they take arguments as JSON text
        for call in (call for each in messages for call in each.get("tool_calls", ())):
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if model.name.startswith("olmo3_think"):  # it has no `tool` role
        for result in messages[2::2]:
            result |= user(f"<tool_response>\n{result['content']}\n</tool_response>")
    for turn in (1, 2):
        ours = model.stock.decode(engine.prompts[turn])
        theirs = model.render(messages[: 2 * turn + 1], tools)
        if re.fullmatch(DROP_CALLS, model.name):
            bridge = model.stock.decode(engine.prompts[turn][len(engine.prompts[turn - 1]) :])
            assert theirs.endswith(ends[0] + bridge.partition(ends[0])[2])
        else:
            ours, theirs = (t if lists_tools else t.rpartition("Go")[2] for t in (ours, theirs))
            assert without_reasoning(ours) == without_reasoning(theirs)


def check_constraints(model):
    """A grammar allows what the template writes, and a stream of it is never taken back."""
    tools, schema = model.play.agent.toolbox.schemas, {"type": "integer"}
    request = {"reads_calls": True, "stop": [], "splits_reasoning": True}
    chat, calls = model.chat.with_kwargs(THINKING), [{"name": "note", "arguments": ARGUMENTS[1]}]
    if chat.has_unread_format:
        tools = ()
    prompt = chat.opening([user("Go")], tools)
    writer = MessageWriter(chat, request, prompt.lead, has_prefill=False)
    thinks = chat.tokenizer.channels or chat.tokenizer.template.reasoning_tag
    thought = {"reasoning_content": "Hm."} if thinks else {}
    result = {"role": "tool", "tool_call_id": "call00001", "name": "note", "content": "."}
    cases = [
        (assistant("12", **thought), {"format": {"schema": schema, "strict": True}}),
        (
            assistant("", tool_calls=calls, **thought),
            {"must_call": ["note"]},
        ),
    ]
    for message, demand in cases[: 1 + bool(tools)]:
        reply = chat.written_reply(message, [result] * ("must_call" in demand), [user("Go")], tools)
        empty = "<|content_text|><|end_message|><|message_model|>"  # Inkling's, for a content of ""
        reply = np.array(model.encode(model.stock.decode(reply).replace(empty, "")))
        matcher = grammar_for(chat, request | demand, tools, prompt).start()
        for place, token in enumerate(reply.tolist()):
            assert matcher.compute_logit_bias()[token], repr(
                model.stock.decode(reply[: place + 1])[-60:]
            )
            matcher.consume_token(token)
        said = chat.tokenizer.without_eos(reply)
        whole = writer.whole(said, chat.read_calls(writer.text(said), tools), 1)
        assert (whole["content"] or "").strip() == message["content"]
        assert len(whole.get("tool_calls", ())) == len(message.get("tool_calls", ()))
        for end in range(min(len(said), 40)):
            draft = writer.draft(said[:end])
            assert all((whole.get(part) or "").startswith(text) for part, text in draft.items())


def text_of(model, trajectory):
    return model.stock.decode(trajectory.rows[0].tokens)


def without_reasoning(text):
    """Templates drop the empty block that a prompt opened, once its turn is an earlier one."""
    return re.sub(r"</?think>\s*|<\|channel>thought\n<channel\|>", "", text)


def test_the_manual_counts_them():
    page = (Path(__file__).parents[3] / "docs/reference/templates.md").read_text()
    if f"TRL {version('trl')}" not in page:
        pytest.skip("the manual counts the templates of another version of TRL")
    formats = [matching(EXPECTED, name)[0] for name in TEMPLATES]
    refused = [name for name, calls in zip(TEMPLATES, formats, strict=True) if calls is None]
    page = " ".join(page.split())
    assert f"All {len(TEMPLATES)} pass" in page
    assert f"{len(TEMPLATES) - len(refused)} of them also pass" in page
    listed = page.partition(f"The other {len(refused)} have no format")[2].partition("##")[0]
    assert sorted(set(re.findall(r"`(\w+)`", listed)) & TEMPLATES.keys()) == sorted(refused)
