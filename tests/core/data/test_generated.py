"""Tasks that are made from a name: those of the real reasoning-gym, and bare seeds."""

import importlib.util
import json
import subprocess

import pytest
import reasoning_gym

from rollbook_core.data import DataSettings, read_tasks
from rollbook_core.data.generated.gym_writer import draw
from rollbook_core.data.generated.seeds import first_seed
from rollbook_core.data.sources import split_list
from rollbook_core.errors import DataError

DIGITS = {"min_digits": 1, "max_digits": 1}  # 100 products


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def tasks(source, split="train"):
    return list(read_tasks(DataSettings(train=source, eval=source), split, 0))


def questions(name, options, is_held_out, size, seed=0):
    first = first_seed("eval" if is_held_out else "train", seed)
    return [entry["question"] for entry in draw(name, options, is_held_out, size, first)]


def test_a_generators_tasks_are_the_packages_own_and_are_drawn_once(monkeypatch):
    source = "reasoning-gym:chain_sum(size=20, min_terms=3, max_terms=3, allow_negation=true)"
    options = {"min_terms": 3, "max_terms": 3, "allow_negation": True}
    own = reasoning_gym.create_dataset("chain_sum", seed=first_seed("train", 0), size=60, **options)
    entries = {entry["question"]: json.loads(json.dumps(entry)) for entry in own}
    drawn = tasks(source)
    assert len({task.prompt for task in drawn}) == 20
    for task in drawn:
        entry = entries[task.prompt]
        origin = {"generator": "chain_sum", "options": options, "metadata": entry["metadata"]}
        assert (task.answer, task.columns) == (entry["answer"], {"reasoning_gym": origin})
    monkeypatch.delattr(subprocess, "run")
    assert tasks(source) == drawn


def test_a_small_generator_gives_each_question_once_and_to_one_split():
    trained = questions("products", DIGITS, False, 2000)
    held_out = questions("products", DIGITS, True, 200, seed=7)
    assert len(trained) + len(held_out) == len({*trained, *held_out}) == 100
    assert 10 < len(held_out) < 30


def test_another_seed_gives_other_tasks_and_a_larger_size_adds_to_them():
    first = questions("gcd", {}, False, 20)
    assert set(first).isdisjoint(questions("gcd", {}, False, 20, seed=1))
    assert questions("gcd", {}, False, 300)[:20] == first


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("chain_sum", {"max_term": 3}, "Did you mean max_terms"),
        ("chain_sum", {"min_terms": 9}, "refuses these options.*max_terms must be"),
        ("chain_sum", {"min_terms": "two"}, "refuses these options: TypeError"),
        ("composite", {}, "each as a source of its own"),
        ("propositional_logic", {}, "copying a premise always wins"),
    ],
)
def test_a_generator_that_cannot_work_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        questions(name, options, False, 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("reasoning-gym:chain_sums", "there is no generator chain_sums. Did you mean chain_sum"),
        ("reasoning-gym:", "a name must follow"),
        ("reasoning-gym:gcd(size=0)", "size must be a whole number"),
        ("reasoning-gym:gcd(3)", "write its options in brackets"),
        ("reasoning-gym:gcd(size=3", "write its options in brackets"),
        ("reasoning-gym:gcd(size=len('a'))", "size must be a number"),
        ("builtin:seeds(sise=3)", "sise is unknown"),
    ],
)
def test_a_bad_source_is_refused_with_its_key(source, message):
    with pytest.raises(DataError, match=f"data.eval: .*{message}"):
        tasks(source, "eval")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(DataError, match="make setup EXTRAS=reasoning-gym"):
        tasks("reasoning-gym:gcd")


def test_sources_with_options_can_be_listed():
    listed = [
        "reasoning-gym:a(b={'c': ')'})",
        "d.jsonl",
        "reasoning-gym:e",
        "builtin:seeds(f='?:')",
    ]
    assert split_list(DataSettings(train=listed).train) == listed
    keys = [task.key for task in tasks(["builtin:seeds(size=1)", "builtin:seeds(size=1, seed=1)"])]
    assert keys == ["seeds#1/1", "seeds#2/1"]


def test_held_out_seeds_are_never_trained_on():
    trained, held_out = (tasks("builtin:seeds(prompt='Play?')", each) for each in ("train", "eval"))
    assert (len(trained), len(held_out), trained[0].prompt) == (2000, 200, "Play?")
    assert len({task.columns["seed"] for task in trained + held_out}) == 2200
    assert max(t.columns["seed"] for t in trained) < 2**30 <= held_out[0].columns["seed"]
