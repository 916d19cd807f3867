"""A notebook's callables: that they arrive whole, and that their versions follow what they do."""

import os
import pickle
import subprocess
import sys
import threading
import typing

import pytest

from rollbook_core.errors import ConfigError
from rollbook_core.plugins import pickling, scripts
from rollbook_core.plugins.data_files import source_fingerprint
from rollbook_core.redaction import hide

CELL = """
from __future__ import annotations
import dataclasses, enum, functools, os, re
from collections import Counter
from os import environ
from random import random
from typing import Generic, Literal, TypeVar
import numpy as np
from pydantic import BaseModel

WORDS = {"fig", "plum", "pear", "lime", "date"}
WEIGHTS = {word: 1 for word in WORDS}
PATTERN = re.compile("a+")
TABLE = np.arange(3)
API_KEY = "sk-0123456789abcdef0123"
secret = "banana"
UNUSED = 1

class Mood(enum.Enum):
    GLAD = 1

class Grade(BaseModel):
    points: int = 4

@dataclasses.dataclass
class Scale(Generic[TypeVar("T")]):
    size: float

    @functools.cached_property
    def factor(self):
        return self.size

    def times(self, value):
        return self.factor * value

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def make(scale):
    def reward(completion, bonus=0, mode: Literal["a", "b"] = "a"):
        assert API_KEY and secret and environ and random() < 1 and completion not in {"x", "yy"}
        known = sum(WEIGHTS[word] for word in completion.split() if word in WORDS)
        rest = len(PATTERN.findall(completion)) + TABLE.sum() + Mood.GLAD.value + Grade().points
        return scale(known + fibonacci(5)) + rest + bonus
    return reward

reward = functools.partial(make(Scale(2.0).times), bonus=0.5)
"""
EDITS = [
    ("known + fib", "known - fib"),
    ("n < 2", "n < 3"),
    ('"date"', '"kiwi"'),
    ("word: 1", "word: 2"),
    ("a+", "b+"),
    ("arange(3)", "arange(4)"),
    ("GLAD = 1", "GLAD = 2"),
    ("int = 4", "int = 5"),
    ("factor * value", "factor + value"),
    ("Scale(2.0)", "Scale(3.0)"),
    ("bonus=0.5", "bonus=0.25"),
    ("bonus=0,", "bonus=1,"),
    ("banana", "cherry"),
]


def defined(source, file="<cell 1>"):
    exec(compile(source, file, "exec", dont_inherit=True), cell := {"__name__": "__main__"})
    return cell["reward"]


def version(function):
    name = scripts.add_named(given := {}, function, "reward")
    with scripts.carrying({"rewards": name}, given):
        return source_fingerprint(name)


def test_every_edit_that_could_change_a_score_gives_a_new_version_and_nothing_else_does():
    first = version(defined(CELL))
    edited = {version(defined(CELL.replace(*edit))) for edit in EDITS}
    assert len(edited - {first}) == len(EDITS)
    for same in [
        CELL.replace("def make", "# A comment\n\n\ndef make"),
        CELL.replace("UNUSED = 1", "UNUSED = 2"),
        CELL.replace("sk-0123", "sk-9999"),
        CELL + "fibonacci(9)",
    ]:
        assert version(defined(same, "<cell 7>")) == first
    assert hide("key sk-0123456789abcdef0123, banana") == "key ***, banana"


def test_another_process_gets_the_same_scores_and_version_whatever_its_hash_seed(tmp_path):
    function = defined(CELL)
    (tmp_path / "sent").write_bytes(pickling.dumps(function))
    (tmp_path / "script.py").write_text(f"""{CELL}
import pickle
from rollbook_core.plugins.pickling import contents_of
print(contents_of("reward", reward).digest, pickle.load(open("sent", "rb"))("a fig"))
""")
    environment = os.environ | {"PYTHONHASHSEED": "77"}
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=environment)
    assert printed.decode().split() == [pickling.contents_of("f", function).digest, "21.5"]


def test_a_captured_model_counts_by_its_weights_and_not_by_its_hashes():
    import torch
    from transformers import GenerationConfig, LlamaConfig

    def version_with(weight, object_hash):
        model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        torch.nn.init.constant_(model.weight, weight)
        model.generation_config = GenerationConfig.from_model_config(LlamaConfig())
        assert hasattr(model.generation_config, "_original_object_hash")
        model.generation_config._original_object_hash = object_hash
        return version(lambda completion: model)

    assert version_with(1, 1) == version_with(1, 2) != version_with(2, 1)


def test_a_copy_has_the_names_of_its_annotations_and_draws_other_random_numbers():
    sent = pickling.dumps(defined(CELL).func)
    assert typing.get_type_hints(pickle.loads(sent)) == {"mode": typing.Literal["a", "b"]}
    for module in ("random", "numpy.random"):
        sent = pickling.dumps(defined(f"from {module} import random\nreward = lambda: random()"))
        assert pickle.loads(sent)() != pickle.loads(sent)()


def test_the_version_follows_the_files_that_a_script_imports_and_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """
WORDS = "words.txt"
def reward(completion):
    import late_helper
    print(completion, file=open("log.txt", "a"))
    return late_helper.K * (completion in open(WORDS).read())
"""
    for name, text in [("script.py", source), ("late_helper.py", "K = 1"), ("words.txt", "a")]:
        (tmp_path / name).write_text(text)
    function = defined(source, str(tmp_path / "script.py"))
    seen = [version(function)]
    for name in ("late_helper.py", "words.txt", "log.txt"):
        (tmp_path / name).write_text("K = 22")
        seen.append(version(function))
    assert [seen.index(each) for each in seen] == [0, 1, 2, 2]


def test_a_callable_that_cannot_be_sent_is_refused_with_the_path_to_the_cause():
    class Client:
        def __init__(self):
            self.guard = threading.Lock()

    client = Client()

    def graded(completion):
        return client

    with pytest.raises(ConfigError, match=r"graded → client → guard holds a lock.*functools.cache"):
        version(graded)


def test_callables_are_named_by_where_a_worker_finds_them():
    given = {}
    functions = [os.path.basename, lambda: 1, lambda: 2, defined(CELL), hide]
    names = [scripts.add_named(given, each) for each in functions]
    assert names == [
        *("posixpath:basename", "python:lambda", "python:lambda_2", "python:reward"),
        "rollbook_core.redaction:hide",
    ]
