"""Honest code passes in every layout, and a broken sandbox or task is never a zero."""

import json
import resource

import pytest

from rollbook_core.errors import DataError
from rollbook_core.sandbox import SandboxError, fusion
from rollbook_rewarder.scorer import task_checker
from tests.rewarder.support import entries, outcomes, scorer_of, task_of, verdicts
from tests.support.sandboxes import fusion_server, needs_bubblewrap

pytestmark = needs_bubblewrap

HUMAN_EVAL = {
    "prompt": 'from typing import List\n\n\ndef total(xs: List[int]) -> int:\n    """Add."""\n',
    "entry_point": "total",
    "test": """
METADATA = {}

def check(candidate):
    assert True, "This prints if this assert fails"
    assert candidate([]) == 0
    result = candidate([1, 2])
    assert result == 3
    for n in (4, 5):
        assert candidate([n, n]) == 2 * n
""",
}


def passes(scorer, code, *tests, **columns):
    [verdict] = verdicts(scorer, [code], test_list=list(tests), **columns)
    assert (verdict.reward, verdict.scores[0].logged) == (1, None), verdict.scores[0].error


def test_values_arrive_as_they_were_returned(scorer):
    imports = ["import array, datetime", "from collections import *", "from decimal import Decimal"]
    imports += ["from fractions import Fraction"]
    values = [
        *("(1, [2.5, None], {3: {4}})", "frozenset({(1, 2)})", "-7**9000", "0.1 + 0.2", "1e999"),
        *("2 - 1j", "'é\\ud800 \\n'", "b'\\0'", "bytearray(2)", "True", "range(1, 9, 2)", "int"),
        *("Counter('aab')", "OrderedDict(b=1, a=2)", "deque([1], 3)", "defaultdict(list, a=[1])"),
        *("Decimal('1.10')", "Fraction(1, 3)", "array.array('i', [1])", "{1: 2}.items()", "''"),
        *("datetime.datetime(2020, 1, 2, 3)", "datetime.date(2020, 1, 2)", "datetime.timedelta(1)"),
    ]
    tests = [f"assert f({n}) == {x} and type(f({n})) is type({x})" for n, x in enumerate(values)]
    passes(scorer, f"f = [{', '.join(values)}].__getitem__", *tests, test_imports=imports)


def test_arguments_are_changed_in_place_and_keep_their_identity(scorer):
    code = "def f(rows):\n    rows[0].sort()\n    rows.append(rows)\n    return rows"
    test = "row = [2, 1]; rows = [row]\nassert f(rows) is rows is rows[1] and row == [1, 2]"
    passes(scorer, code, test)


def test_the_solutions_classes_iterators_and_errors_can_be_used(scorer):
    code = """
import collections, dataclasses, itertools, re
@dataclasses.dataclass
class Node:
    value: int
    left: object = None
    def __add__(self, other): return Node(self.value + other.value)
class Empty(ValueError): pass
def depth(node): return node and 1 + (depth(node.left) or 0)
def head(items):
    if not items: raise Empty("none")
    print("first", items[0])
    return collections.namedtuple("Head", "item")(items[0])
count, find, apply = itertools.count, re.search, lambda f, items: [f(x) for x in items]
if __name__ == "__main__":
    print(head(input()))
"""
    passes(
        scorer,
        code,
        "assert depth(root) == 2 and root.left.value == 2 and isinstance(root, Node)",
        "assert Node(1) + Node(2) == Node(3) != Node(4)",
        "assert next(count(5)) == 5 and 7 in count(5)",
        "assert find('b', 'ab').span() == (1, 2) and not find('c', 'ab')",
        "assert apply(lambda x: x + 1, (x for x in [1, 2])) == [2, 3]",
        "try:\n    head([])\n    assert False\nexcept Empty as e:\n    assert str(e) == 'none'",
        "try:\n    head([])\n    assert False\nexcept ValueError:\n    pass",
        "with contextlib.redirect_stdout(io.StringIO()) as out:\n    assert head([4]).item == 4",
        "assert out.getvalue() == 'first 4\\n'",
        test_setup_code="root = Node(1)\r\nroot.left = Node(2) \r\n",
    )


def test_a_class_of_the_tests_is_shared_with_the_solution(scorer):
    setup = """
class Link:
    def __init__(self, value, rest=None): self.value, self.rest = value, rest
    def __eq__(self, other): return self.value == other.value
chain = None
for n in range(3000): chain = Link(n, chain)
"""
    code = "def push(chain): chain.value = 'old'; return Link('new', chain)"
    test = "assert (new := push(chain)) == Link('new') and new.rest is chain == Link('old')"
    passes(scorer, code, test, test_setup_code=setup)


def test_numpy_is_there_for_both(scorer):
    code = "import numpy\ndef f(x): return numpy.array(x) * 2, numpy.int64(3)"
    passes(scorer, code, "assert np.array_equal(f([[1, 2]])[0], [[2, 4]]) and f([])[1] == 3")


def test_a_task_may_ask_for_a_function_with_a_built_ins_name(scorer):
    replies = ["def sum(a, b): return a + b", "def add(a, b): return a + b"]
    columns = {"test_list": ["assert sum(1, 2) == 3"], "code": "def sum(a, b): ..."}
    assert outcomes(scorer, replies, **columns) == [1, 0]


def test_a_human_eval_reply_is_a_function_or_its_body(scorer):
    replies = [
        "    total = sum(xs)\n    return total\n",
        "n = sum(xs)\n    return n",
        "```python\nreturn sum(xs)\n```",
        "```python\ndef total(xs: List[int]):\n    return sum(xs)\n```",
        "    pass",
    ]
    assert outcomes(scorer, replies, **HUMAN_EVAL) == [1, 1, 1, 1, 0]


def test_the_share_counts_each_test_even_after_one_has_left(share_scorer):
    replies = ["    return 0", "    return sum(xs) if xs else exit()"]
    assert outcomes(share_scorer, replies, **HUMAN_EVAL) == [1 / 3, 2 / 3]


def test_tests_that_are_only_defined_are_run(share_scorer):
    test = """
import unittest
from solution import f as g
def test_one(): assert g(1) == 1
def test_two(): assert g(2) == 4
class Cases(unittest.TestCase):
    def setUp(self): self.n = 3
    def test_three(self): self.assertEqual(g(self.n), 9)
    def test_text(self): self.assertRaises(TypeError, g, None)
if __name__ == "__main__":
    unittest.main()
"""
    assert outcomes(share_scorer, ["f = lambda x: x * x", "f = abs"], test=test) == [1, 0.5]


def test_a_program_is_judged_by_its_output(share_scorer):
    cases = {"inputs": ["1 2\n", ["3", "4"]], "outputs": ["3 \r\n1.500000\n", ["7", "3.5"]]}
    replies = [
        "import os, sys\n"
        "a, b = map(int, os.read(0, os.fstat(0).st_size).split())\n"
        "if __name__ == '__main__': print(a + b); print((a + b) / 2 + 1e-9); sys.exit()",
        "import threading\n"
        "def main(): a, b = map(int, input().split()); print(a + b, (a + b) / 2, sep='\\n')\n"
        "threading.Thread(target=main).start()",
    ]
    assert outcomes(share_scorer, replies, input_output=json.dumps(cases)) == [1, 0.5]


def test_a_function_is_judged_by_its_results(scorer):
    cases = {
        "fn_name": "pair",
        "inputs": [[1, 2], [3, 4]],
        "outputs": [[[2, {"1": 1}]], [4, {"3": 3}]],
    }
    replies = [
        "def pair(a, b): return b, {a: a}",
        "class Solution:\n    def pair(self, a: int, b) -> List[int]: return [b, Counter([a] * a)]",
        "def pair(a, b): return a, {a: a}",
    ]
    assert outcomes(scorer, replies, input_output=cases) == [1, 1, 0]


@pytest.mark.parametrize(
    "truth",
    [
        {"inputs": [[1]], "outputs": [2], "fn_name": "f"},
        {"inputs": ["1"], "outputs": ["2"], "fn_name": "f"},
        [{"input": "1", "output": "2", "metadata": {"func_name": "f"}}],
        {"functional": "assert f(1) == 2"},
        ["assert f(1) == 2"],
    ],
)
def test_tests_may_be_the_answer_as_in_verls_rows(scorer, truth):
    assert outcomes(scorer, ["def f(x): return x + 1"], json.dumps(truth)) == [1]


def test_long_lists_arrive_as_they_were_returned(scorer):
    items = "[1], [None], [-2**40, 7], [9**99], [0.1, 1, True, None, '', 'é\\ud800,']"
    test = f"for x in {items}: x *= 300; assert repr(f(x)) == repr((x, tuple(x), [*x, [1]]))"
    passes(scorer, "f = lambda x: (x[:], tuple(x), [*x, [1]])", test)


def test_a_program_that_times_out_loses_only_that_test(share_scorer):
    # It rings the checker's alarm itself, since a short timeout would fail on a busy machine.
    code = "import os, time\nif (x := input()) == '1': os.kill(2, 14); time.sleep(60)\nprint(x)"
    cases = {"inputs": ["1", "2"], "outputs": ["1", "2"]}
    [verdict] = verdicts(share_scorer, [code], input_output=cases)
    assert verdict.reward == 0.5
    assert verdict.scores[0].logged == {"failure": "test 1: it took too long"}


def test_a_program_may_do_what_judges_allow(scorer):
    code = """
import os, resource
most = resource.getrlimit(resource.RLIMIT_STACK)[1]
resource.setrlimit(resource.RLIMIT_STACK, (most, most))
assert most == HOSTS and os.path.dirname(__file__)
print(10 ** int(input()), "0.00000010")
""".replace("HOSTS", str(resource.getrlimit(resource.RLIMIT_STACK)[1]))
    cases = {"inputs": ["5000"], "outputs": [f"1{'0' * 5000} 1e-07"]}
    assert outcomes(scorer, [code], input_output=cases) == [1]


def test_a_programs_error_is_logged(scorer):
    [verdict] = verdicts(scorer, ["print([][0])"], input_output={"inputs": [""], "outputs": ["1"]})
    assert verdict.scores[0].logged == {"failure": "test 1: IndexError: list index out of range"}


def test_json_may_hold_integer_keys_and_long_integers(scorer):
    cases = f'{{"fn_name": "f", "inputs": [[{{"1": 5000}}]], "outputs": [1{"0" * 5000}]}}'
    assert outcomes(scorer, ["def f(d): return 10 ** d[1]"], input_output=cases) == [1]


def test_a_task_may_ask_for_a_function_with_a_name_from_math(scorer):
    tests = ["assert gcd(4, 6) == 2", "assert isclose(half(1), sqrt(0.25))"]
    replies = [f"gcd = lambda a, b: {n}\nhalf = lambda x: x / 2" for n in (2, 0)]
    assert outcomes(scorer, replies, test_list=tests) == [1, 0]


def test_a_constant_or_a_type_may_be_the_solution(scorer):
    passes(scorer, "ANSWER = 42", "assert ANSWER == 42")
    passes(scorer, "f = str", "assert f(1) == '1'")


def test_pytests_setup_method_is_run(scorer):
    test = """
class TestIt:
    def setup_method(self, method): self.x = -1
    def test_it(self): assert f(self.x) == 1
"""
    assert outcomes(scorer, ["f = abs", "f = int"], test=test) == [1, 0]


@pytest.mark.parametrize(
    ("columns", "error"),
    [
        ({}, "finds no tests"),
        ({"test_list": []}, "finds no tests"),
        (
            {"test_list": ["assert f(1) == 2", "assert f(1"]},
            r"cannot read `test_list\[1\]`, line 1",
        ),
        ({"test_list": ["f(1) == 2"]}, "without `assert`"),
        ({"test_list": ["assert (f(1) == 2, 'no')"]}, "cannot fail"),
        ({"test_list": ["assert len([1]) == 1"]}, "call nothing of the solution's"),
        ({"test_list": [5]}, "needs Python"),
        ({"test": "def verify():\n    assert f(1)"}, "no test that asserts anything and is run"),
        ({"test": "def check(c):\n    assert c(1)"}, "needs `entry_point`"),
        ({"test": "def test_it(tmp_path):\n    assert f(1)"}, "no fixture"),
        ({"test": "import torch\nassert f(1)"}, "import torch, which the sandbox lacks"),
        ({"test": "assert f(1) == pytest.approx(1)"}, "import pytest, which the sandbox lacks"),
        ({"test": "assert same(f(1), 1)", "entry_point": "f"}, "use `same`, which they do not"),
        ({"test": "from solution import f\nassert same(f(1), 1)"}, "use `same`, which they do not"),
        ({"test": "def setup_function(): pass\nassert f(1)"}, "cannot run `setup_function`"),
        ({"test": "if 1:\n  class T(unittest.TestCase): pass\nassert f(1)"}, "at the top level"),
        ({"input_output": ""}, "finds no tests"),
        ({"input_output": '{"inputs": ['}, "as JSON"),
        ({"input_output": {"inputs": [], "outputs": []}}, "0 inputs"),
        ({"input_output": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
    ],
)
def test_a_task_without_usable_tests_is_refused(scorer, columns, error):
    with pytest.raises(DataError, match=rf"tasks.jsonl:8: unit_tests .*{error}"):
        scorer.check(task_of(**columns))


def test_tests_that_cannot_start_give_no_score(scorer):
    [error] = outcomes(scorer, ["f = abs"], test="from math import nothing\nassert f(1)")
    assert "could not be started: ImportError" in error


def test_a_sandbox_that_breaks_gives_no_score(monkeypatch):
    monkeypatch.setattr(fusion, "_RETRY_DELAYS", ())
    with fusion_server() as server:  # noqa: SIM117
        with scorer_of({"name": "unit_tests", "sandbox": {"url": server.url}}) as scorer:
            server.scripted.append((500, {}))
            [verdict] = verdicts(scorer, ["f = abs"], test_list=["assert f(1)"])
    assert verdict.reward is None
    assert "HTTP 500" in verdict.scores[0].error


def test_a_run_is_refused_where_code_cannot_be_isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="apt-get install bubblewrap"):
        task_checker(entries("unit_tests"))


def test_the_version_follows_what_can_change_a_score():
    def version(**entry):
        return scorer_of({"name": "unit_tests", **entry}).versions["unit_tests"]

    assert version() == version(timeout=10) == version(sandbox={"max_concurrency": 3})
    assert len({version(), version(timeout=1), version(partial_credit=True)}) == 3
