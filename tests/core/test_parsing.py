import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook_core.parsing import (
    DuplicateKeyError,
    TooDeepError,
    YamlError,
    is_too_deep,
    is_too_deep_json,
    load_json,
    load_yaml,
    replace_surrogates,
)

SEEDED = settings(derandomize=True, max_examples=60, deadline=None)
TEXT = st.text('x[{"\\\né😀', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**80), 2**80) | st.floats(-1e30, 1e30) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=10,
)


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@SEEDED
@given(VALUES, st.integers(0, 4))
def test_json_reads_back_exactly_unless_it_is_deeper_than_the_limit(value, limit):
    text, too_deep = json.dumps(value), depth_of(value) > limit
    assert is_too_deep(value, limit) == is_too_deep_json(text, limit) == too_deep
    if too_deep:
        with pytest.raises(TooDeepError):
            load_json(text, max_depth=limit)
    else:
        assert json.dumps(load_json(text, max_depth=limit)) == text


def test_json_too_deep_for_the_parser_is_refused_in_the_same_way():
    with pytest.raises(TooDeepError, match="more than 64 deep"):
        load_json("[" * 10**6)


def test_a_repeated_json_key_is_refused_unless_allowed():
    text = '[{"a": {"b": 1, "c": 2, "\\u0062": 3}}]'
    with pytest.raises(DuplicateKeyError, match="'b' twice"):
        load_json(text)
    assert load_json(text, allow_duplicate_keys=True) == [{"a": {"b": 3, "c": 2}}]


@SEEDED
@given(VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_yaml_reads_back_exactly(value, encoding):
    assert load_yaml(yaml.safe_dump(value, allow_unicode=True).encode(encoding)).value == value


def test_yaml_keys_keep_their_lines_and_may_override_a_merge():
    document = load_yaml("a: &a {x: 1}\nb:\n  <<: *a\n  x: 2\nc:\n  - 3\n")
    assert document.value == {"a": {"x": 1}, "b": {"x": 2}, "c": [3]}
    assert (document.lines["b", "x"], document.lines["c", 0]) == (4, 6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a:\n  - b: 1\n    'b': 2", "f, line 3: a.0.b is given twice."),
        ("a: &a [*a]", "f, line 1: the text may nest at most 8 levels deep."),
        ("- " * 2000, "f: the text may nest at most 8 levels deep."),
        ("a: &a [1, 1, 1, 1]\nb: [*a, *a, *a]", "f: the text may hold at most 20 values."),
        ("a:\n\tb: 1", "Indent with spaces, not tabs."),
        ("[a]: 1", "f, line 1: not valid YAML: found unhashable key."),
        ("a: 2024-13-01", "f: not valid YAML: month must be in 1..12."),
        ("a: \x07", "f: not valid YAML: it holds a control character."),
        ("a: é".encode("cp1252"), "f: not UTF-8 or UTF-16 text. Save it as UTF-8."),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_yaml_is_refused_with_its_line(content, message):
    with pytest.raises(YamlError) as caught:
        load_yaml(content, max_depth=8, max_values=20)
    assert caught.value.at("f").endswith(message)


@SEEDED
@given(st.lists(st.sampled_from("a?é😀\0\ud800\udfff")).map("".join))
def test_only_surrogates_are_replaced(text):
    assert replace_surrogates(text) == text.encode(errors="replace").decode()
