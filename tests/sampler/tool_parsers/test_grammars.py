"""Whatever a call's grammar allows is read back as a call that the tool's schema accepts."""

import re
from enum import Enum
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from rollbook_core.models.grammar import GrammarError, GrammarWriter
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_sampler.tool_parsers import FORMATS
from rollbook_sampler.tool_parsers.grammars import CallGrammar
from tests.support.templates import save_tokenizer


class Unit(Enum):
    METRE = "m"
    TWO = "2"


class Point(BaseModel):
    model_config = ConfigDict(extra="forbid")
    x: Annotated[int, Field(ge=-9, le=9)]


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")
    note: Annotated[str, Field(max_length=9)] | None = None
    word: Annotated[str, Field(min_length=1, max_length=5)]
    unit: Unit = Unit.METRE
    count: Annotated[int, Field(ge=1, le=99)]
    points: Annotated[list[Point], Field(max_length=2)] = []
    mode: Literal["a b", 3] = 3
    exact: bool = False


TOOL = {"name": "measure", "parameters": Arguments.model_json_schema()}


@pytest.fixture(scope="module", params=["markers are tokens", "markers are text"])
def tokenizer(request, tmp_path_factory):
    folder, markers = tmp_path_factory.mktemp("tokenizer"), []
    if request.param == "markers are tokens":
        reserved = " ".join(marker for each in FORMATS.values() for marker in each.reserved)
        markers = re.findall(r"<[^ >]+>|\[\w+\]|｜DSML｜", reserved)
    save_tokenizer(folder, special=markers, plain=[])
    return Tokenizer(folder)


def grammar_of(tokenizer, calls, tool):
    writer = GrammarWriter(tokenizer.vocabulary())
    return writer.compile(CallGrammar(calls, writer, tool).expression())


def walk(grammar, random):
    matcher, tokens = grammar.start(), []
    while not matcher.is_stopped():
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
        matcher.consume_token(token := int(random.choice(allowed)))
        tokens.append(token)
    assert not matcher.is_error()
    return np.array(tokens)


@pytest.mark.parametrize("name", FORMATS)
def test_every_reply_that_it_allows_is_a_valid_call(tokenizer, name):
    calls, random, given = FORMATS[name], np.random.default_rng(0), set()
    grammar = grammar_of(tokenizer, calls, TOOL)
    for _ in range(25):
        tokens = walk(grammar, random)
        [call] = calls.parse(text := tokenizer.decode(tokens, keep_special=True), [TOOL])
        assert (call.name, call.error) == ("measure", None), text
        given |= Arguments.model_validate(call.arguments).model_fields_set
    assert given == set(Arguments.model_fields)


@pytest.mark.parametrize("name", FORMATS)
def test_a_tool_without_parameters_is_called_without_arguments(tokenizer, name):
    grammar = grammar_of(tokenizer, FORMATS[name], {"name": "now"})
    text = tokenizer.decode(walk(grammar, np.random.default_rng(0)), keep_special=True)
    assert [(call.name, call.arguments) for call in FORMATS[name].parse(text)] == [("now", {})]


def test_a_name_that_the_format_cannot_spell_is_refused(tokenizer):
    with pytest.raises(GrammarError, match="cannot spell the names of tool a>b"):
        grammar_of(tokenizer, FORMATS["qwen3_coder"], {"name": "a>b"})


@pytest.mark.parametrize("name", ["qwen", "qwen3_coder", "pythonic"])
def test_a_schema_cannot_force_a_control_token(tokenizer, name):
    tool = {"name": "f", "parameters": {"properties": {"a": {"enum": ["x<|end|>"]}}}}
    with pytest.raises(GrammarError, match="control tokens"):
        grammar_of(tokenizer, FORMATS[name], tool)
