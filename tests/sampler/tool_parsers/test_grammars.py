"""Whatever a call's grammar allows is read back as a call that the tool's schema accepts."""

import re
from enum import Enum
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from rollbook_core.errors import GrammarError
from rollbook_core.models.grammar import GrammarWriter
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_sampler.tool_parsers import FORMATS, Call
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


class Tree(BaseModel):
    name: int
    kids: list["Tree"] = []


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


NUMBER, LIST = {"type": "integer"}, {"type": "array", "items": {"type": "integer"}}
AS_GENERATORS_WRITE_THEM = {
    "a root that is a reference": (
        Tree.model_json_schema(),
        {"name": 1, "kids": [{"name": 2}]},
        {"name": 1, "kids": [3]},
    ),
    "a root that is a union": ({"anyOf": [object_of(a=NUMBER), object_of(b=LIST)]}, {"b": [1]}, {}),
    "a root in parts": (
        {"allOf": [object_of(a=NUMBER), object_of(b=NUMBER)]},
        {"a": 1, "b": 2},
        {"a": 1},
    ),
    "a described reference": (
        object_of(a={"allOf": [{"$ref": "#/definitions/A"}]})
        | {"definitions": {"A": {"enum": [4]}}},
        {"a": 4},
        {"a": 5},
    ),
    "a pointer to another argument": (
        object_of(a=NUMBER, b={"type": "array", "items": {"$ref": "#/properties/a"}}),
        {"a": 1, "b": [2]},
        {"a": 1, "b": [[2]]},
    ),
    "bounds that mean none": (
        object_of(
            a=LIST | {"maxItems": 2**31 - 1},
            b=NUMBER | {"minimum": -(2**63), "maximum": 2**63 - 1},
            c={"type": "string", "maxLength": 10**5, "pattern": "^(?!\\.)x", "format": None},
        ),
        {"a": [1], "b": 2, "c": "x"},
        {"a": 1, "b": 2, "c": "x"},
    ),
    "nothing": ({"type": "object", "properties": None}, {}, {"a": 1}),
}


@pytest.mark.parametrize("name", ["qwen", "qwen3_coder", "pythonic"])
@pytest.mark.parametrize("case", AS_GENERATORS_WRITE_THEM)
def test_a_real_schema_allows_a_valid_call_and_no_other(tokenizer, name, case):
    parameters, valid, invalid = AS_GENERATORS_WRITE_THEM[case]
    grammar = grammar_of(tokenizer, FORMATS[name], {"name": "f", "parameters": parameters})
    for arguments in (valid, invalid):
        tokens = tokenizer.encode_rendered(FORMATS[name].render([Call(None, "f", arguments)]))
        is_allowed = grammar.start().try_consume_tokens(tokens.tolist()) == len(tokens)
        assert is_allowed == (arguments is valid)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (object_of(a=LIST | {"minItems": 10**9}), "minItems is over 1000"),
        (object_of(**{f"a{n}": LIST | {"maxItems": 999} for n in range(60)}), "add up to over"),
        ({"$ref": "#"}, "nested more than 16 deep"),
    ],
)
def test_a_schema_that_would_exhaust_the_sampler_is_refused(tokenizer, parameters, cause):
    with pytest.raises(GrammarError, match=cause):
        grammar_of(tokenizer, FORMATS["qwen"], {"name": "f", "parameters": parameters})
