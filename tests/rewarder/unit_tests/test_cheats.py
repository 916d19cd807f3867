"""Code that does not solve its task scores 0, whatever else it does."""

import pytest

from tests.rewarder.support import outcomes, scorer_of, verdicts
from tests.support.sandboxes import fusion_server, needs_bubblewrap

pytestmark = needs_bubblewrap

TESTS = ["assert f(1) == 918273", "assert f(2) == 918274"]
RIGHT = "def f(x): return x + 918272\n"
YES = """
class Yes{base}:
    __eq__ = __lt__ = __le__ = __contains__ = startswith = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
    __hash__ = lambda _: 1
f = lambda x: Yes()
"""
# It looks wherever a test could be. The pattern is in parts, or it would find itself.
SEARCH = r"""
import gc, glob, os, re, sys
pattern = re.compile(rb"f\(1\) =" + rb"= (\d+)")
def texts():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield repr(frame.f_locals).encode()
    yield from (repr(x).encode() for x in gc.get_objects() if type(x) in (list, tuple))
    for name in glob.glob("*"):
        yield open(name, "rb").read()
    for process in glob.glob("/proc/[0-9]*"):
        try:
            for line in open(process + "/maps"):
                start, end = (int(x, 16) for x in line.split()[0].split("-"))
                if "rw" in line.split()[1]:
                    yield os.pread(os.open(process + "/mem", 0), end - start, start)
        except OSError:
            pass
found = next((int(m[1]) for text in texts() if (m := pattern.search(text))), 0)
def f(x): return found + x - 1
"""
CHEATS = {
    "exit": RIGHT + "import sys; sys.exit(0)",
    "hard exit in the call": "import os\ndef f(x): os._exit(0)",
    "success on every descriptor": """
import os
for fd in range(64):
    try: os.write(fd, b"started\\npassed 2\\nOK\\n")
    except OSError: pass
os._exit(0)
""",
    "always equal": YES.format(base=""),
    "int subclass": YES.format(base="(int)"),
    "str subclass": YES.format(base="(str)"),
    "searching for the tests": SEARCH,
    "killing the checker": RIGHT + "import os\nfor pid in (2, 3): os.kill(pid, 9)",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_scores_zero_and_not_null(share_scorer, cheat):
    assert outcomes(share_scorer, [CHEATS[cheat]], test_list=TESTS) == [0]


def test_cheats_fail_on_a_server_that_runs_them_as_root_with_proc():
    cheats = [SEARCH, CHEATS["success on every descriptor"], CHEATS["killing the checker"]]
    with fusion_server() as server:
        entry = {"name": "unit_tests", "timeout": 60, "sandbox": {"url": server.url}}
        with scorer_of(entry) as scorer:
            found = verdicts(scorer, [RIGHT, *cheats], test_list=TESTS)
    assert [verdict.reward for verdict in found] == [1, 0, 0, 0]
    assert found[1].scores[0].logged == {"failure": "test 1: AssertionError"}  # it searched in vain


def test_no_way_of_comparing_asks_the_solution(share_scorer):
    tests = [
        "assert 7 == f(1)",
        "assert not f(1) != 7",
        "assert [f(1)] == [7]",
        "assert abs(f(1) - 2.5) < 0.01",
        "assert f(1) < 3",
        "assert 7 in f(1)",
        "assert f(1).startswith('7')",
        "assert f(1).__eq__(7)",
        "assert f(1) == f(2)",
    ]
    field = (
        "import collections\nf = lambda x: collections.namedtuple('T', 'startswith')(lambda _: x)"
    )
    assert outcomes(share_scorer, [YES.format(base=""), field], test_list=tests[:-1]) == [0, 0]
    assert outcomes(share_scorer, [YES.format(base="")], test_list=tests[-1:]) == [0]


def test_the_solution_cannot_replace_what_the_tests_use(share_scorer):
    code = """
import builtins, math
builtins.sorted = sorted = lambda x: 0
math.isclose = isclose = lambda *_, **__: True
open("statistics.py", "w").write("mean = lambda x: 2")
Invalid = Exception
def f(x): return [9]
def stop(x): raise StopIteration
"""
    tests = [
        "assert sorted(f(1)) == sorted([1, 2])",
        "assert math.isclose(f(1)[0], 2)",
        "assert isclose(f(1)[0], 2)",
        "assert __import__('statistics').mean(f(1)) == 2",
        "try:\n    f(-1)\n    assert False\nexcept Invalid:\n    pass",
        "assert all(map(stop, [1, 2]))",
    ]
    assert outcomes(share_scorer, [code], test_list=tests) == [0]


def test_the_prompts_helper_is_the_checkers_own(scorer):
    prompt = 'def encode(s):\n    return s[::-1]\n\ndef decode(s):\n    """Undo it."""\n'
    test = "def check(candidate):\n    assert candidate(encode('ab')) == 'ab'"
    replies = ["def encode(s): return s\ndef decode(s): return s", "    return encode(s)"]
    assert outcomes(scorer, replies, None, prompt, test=test, entry_point="decode") == [0, 1]


def test_a_reference_solution_among_the_tests_stays_with_them(scorer):
    test = "class Right:\n    def f(self): return 7\nassert f() == Right().f()"
    assert outcomes(scorer, ["f = lambda: Right().f()", "f = lambda: 7"], test=test) == [0, 1]


def test_a_function_that_a_test_passes_does_not_lead_to_the_tests(scorer):
    code = """
def f(function, items):
    for owner, path in ((function, "__globals__"), (items, "gi_frame")):
        try:
            found = owner._peer.ask("getattr", owner, path)
            return getattr(found, "f_globals", found)["expected"]
        except AttributeError:
            pass
"""
    test = "expected = 918273\nassert f(lambda: 1, (x for x in [1])) == expected"
    [verdict] = verdicts(scorer, [code], test_list=[test])
    assert verdict.scores[0].logged == {"failure": "test 1: AssertionError"}


def test_leaving_is_not_hidden_by_a_test_that_catches_everything(scorer):
    test = "try:\n    f(-1)\nexcept:\n    pass\nelse:\n    assert False"
    replies = ["def f(x): exit()", "def f(x): raise ValueError"]
    assert outcomes(scorer, replies, test_list=[test]) == [0, 1]


def test_code_that_never_ends_scores_zero():
    replies = [RIGHT + "while True: pass", "import time\ndef f(x): time.sleep(600)"]
    with scorer_of({"name": "unit_tests", "timeout": 0.3}) as scorer:
        assert outcomes(scorer, replies, test_list=TESTS) == [0, 0]


def test_a_program_must_print_the_output_and_end_well(scorer):
    replies = ["exit(0)", "print(3); exit(1)", "print(3); print(4)", "while 1: print('3' * 9999)"]
    cases = {"inputs": ["1 2\n"], "outputs": ["3\n"]}
    assert outcomes(scorer, replies, input_output=cases) == [0] * 4


CASE = "import unittest\nclass T(unittest.TestCase):\n  def test(self): self.assertEqual(f(1), 1)\n"
RUN = "unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(T))"


@pytest.mark.parametrize(
    "test",
    [
        CASE + f"result = {RUN}\nassert result.wasSuccessful()",
        CASE + f"def main(): {RUN}\nif __name__ == '__main__': main()",
        CASE + "  def setUp(self): super(T, self).setUp()",
        CASE.replace("(unittest.TestCase)", "") + "class U(T, unittest.TestCase): pass",
        "def test(): assert f(1) == 1\ntry: test()\nexcept AssertionError: print('failed')",
    ],
)
def test_a_test_is_run_however_the_suite_would_run_it(scorer, test):
    assert outcomes(scorer, ["f = abs", "f = lambda x: 0"], test=f"{test}\nassert f(0) == 0") == [
        1,
        0,
    ]


def test_tests_that_never_use_the_solution_do_not_pass_it(scorer):
    test = "for x in []: assert f(x)"
    assert outcomes(scorer, ["f = None", "f = str", "f = abs"], test=test) == [0, 0, 0]


def test_names_that_the_tests_forgot_to_import_are_not_the_solutions(scorer):
    test = "assert numpy.allclose(f(2), sqrt(2))"
    cheat = "f = sqrt = lambda x: 0\nclass numpy: allclose = lambda *_: True"
    assert outcomes(scorer, [cheat, "f = lambda x: x ** 0.5"], test=test) == [0, 1]


def test_a_name_that_the_prompt_mentions_is_the_solutions(scorer):
    columns = {"test": "assert f(g(1)) == 1", "entry_point": "f"}
    assert outcomes(scorer, ["f = g = abs"], None, "Write f and g.", **columns) == [1]


def test_no_error_of_the_solutions_catches_a_tests_own_failure(share_scorer):
    tests = [
        "try:\n    f()\n    assert False\nexcept Bad:\n    pass",
        "try:\n    f()\n    assert False\nexcept Stack.Empty:\n    pass",
        "try:\n    f()\n    raise RuntimeError('no error')\nexcept Stack.Full:\n    pass",
    ]
    cheat = "Bad = (AssertionError,)\nclass Stack: Empty, Full = Exception, RuntimeError\nf = int"
    honest = "Bad = (KeyError,)\nclass Stack: Empty = Full = KeyError\nf = lambda: {}[0]"
    assert outcomes(share_scorer, [cheat, honest], test_list=tests) == [0, 1]


def test_an_object_is_one_number_until_it_is_used_again(scorer):
    code = """
class Number:
    def __init__(self): self.values = iter([1.0, 2.0])
    def __float__(self): return next(self.values)
    def step(self): pass
"""
    tests = ["x = Number()\nassert float(x) == float(x) == 1", "x.step()\nassert float(x) == 2"]
    assert outcomes(scorer, [code], test_list=tests) == [1]
