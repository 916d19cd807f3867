"""A task's tests, in whichever layout it has them.

They may be in the task's columns, as in MBPP, HumanEval, APPS and TACO, or in its answer, where
verl's rows keep them. There are three kinds: Python that asserts, arguments of a function with its
results, and inputs of a program with its outputs.
"""

import ast
import json
import re
import textwrap
from collections.abc import Mapping, Set
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from typing import Any

from rollbook_core.data.rows import BadRowError, brief, fold
from rollbook_core.data.schemas.question import text_of
from rollbook_core.data.schemas.row_view import is_empty
from rollbook_core.data.schemas.values import structured
from rollbook_core.parsing import MAX_DEPTH, TooDeepError, is_too_deep, load_json, unique_keys
from rollbook_core.types import Task
from rollbook_rewarder.unit_tests.replies import python_blocks
from rollbook_rewarder.unit_tests.scripts import read_script
from rollbook_rewarder.unit_tests.syntax import Block, parse

Fields = Mapping[str, Any]
_TESTS = (
    *("test_list", "test", "input_output", "tests", "test_cases", "unit_tests"),
    *("functional", "assert_case"),  # in the ground truth of verl's code recipes
)
_SETUP = ("test_imports", "test_setup_code")
_SPELLINGS = {fold(name): name for name in (*_TESTS, *_SETUP, "entry_point", "fn_name")}


class UnusableTestsError(ValueError):
    """A task has no tests that can be run. The text follows the reward's name."""


@dataclass(frozen=True)
class Suite:
    job: dict[str, Any]  # for the checker: its `kind`, its `tests` and what that kind reads
    names: list[str] = field(default_factory=list)  # what a solution defines
    stub: str = ""  # the prompt's code, if a reply may be the body of its last function
    imports: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.job["tests"])


def read_suite(task: Task, packages: Set[str] = frozenset()) -> Suite:
    """`packages` are the modules that the sandbox has beside the standard library."""
    try:
        fields = _fields(task.columns)
        if not (found := _tests_in(fields)):
            answer = _decoded(task.answer, "answer")
            if isinstance(answer, dict):
                found = _tests_in(fields := fields | _fields(answer))
            if (
                not found
                and answer
                and (isinstance(answer, dict | list) or "assert" in str(answer))
            ):
                found = {"answer": answer}
        if not found:
            raise ValueError(
                "finds no tests. Give the task `test_list`, `test` with `entry_point`, or "
                "`input_output`"
            )
        for column, value in found.items():
            if (cases := _cases(column, value)) is not None:
                return _case_suite(column, cases, fields)
        return _script_suite(found, fields, task, packages)
    except BadRowError as error:
        raise UnusableTestsError(f"cannot read the tests: {error}") from None
    except RecursionError:
        raise UnusableTestsError("cannot read the tests, which are nested too deep") from None
    except ValueError as error:
        raise UnusableTestsError(str(error)) from None


def _fields(columns: Fields) -> dict[str, Any]:
    named = {_SPELLINGS.get(fold(name), name): value for name, value in columns.items()}
    return {name: value for name, value in named.items() if not is_empty(value)}


def _tests_in(fields: Fields) -> dict[str, Any]:
    found = {name: _decoded(fields[name], name) for name in _TESTS if name in fields}
    # `test: true` and `test: dev` say which split a row is in.
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, dict | list) or re.search(r"[\s(]", str(value).strip())
    }


def _decoded(value: object, column: str) -> Any:
    """Data sets hold tests as JSON text, and tables as Python's notation."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return _json(value)
    except ValueError as error:
        if isinstance(parsed := structured(value), str):
            raise ValueError(f"cannot read `{column}` as JSON: {error}") from None
        return parsed


def _json(text: str) -> Any:
    try:
        return load_json(text, parse_constant=float)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
    # An integer has more digits than `int` will read. Decimal has no such limit.
    value = json.loads(
        text, parse_int=lambda x: int(Decimal(x)), object_pairs_hook=unique_keys, strict=False
    )
    if is_too_deep(value):
        raise TooDeepError(MAX_DEPTH)
    return value


def _script_suite(found: Fields, fields: Fields, task: Task, packages: Set[str]) -> Suite:
    blocks: list[Block] = []
    for column, value in found.items():
        if isinstance(value, list):
            blocks += [_python(each, f"{column}[{n}]") for n, each in enumerate(value)]
        else:
            blocks += [[statement] for statement in _python(value, column)]
    setup: Block = []
    for column in _SETUP:
        lines = _decoded(fields.get(column, []), column)
        for part in lines if isinstance(lines, list) else [lines]:
            setup += _python(part, column)
    entry_point = fields.get("entry_point")
    if not isinstance(entry_point, str | None):
        raise ValueError(f"needs a name in `entry_point`, not {brief(entry_point)}")
    entry_point = entry_point and entry_point.strip()
    prompt = text_of(task.prompt)
    stub, statements = _stub(prompt, entry_point) if entry_point else ("", [])
    reference = str(fields.get("code", ""))
    script = read_script(
        blocks,
        setup,
        statements,
        entry_point,
        prompt=prompt,
        reference=reference,
        packages=packages,
    )
    job = asdict(script) | {"kind": "script"}
    return Suite(job, script.required or script.wanted, stub, script.imports)


def _python(source: object, column: str) -> Block:
    if not isinstance(source, str):
        raise ValueError(f"needs Python in `{column}`, not {brief(source)}")
    return parse(textwrap.dedent(source.replace("\r\n", "\n")), column)


def _stub(prompt: str, entry_point: str) -> tuple[str, Block]:
    """Return the code in a prompt that ends in the function to write, and its statements."""
    name = entry_point.rpartition(".")[2]
    start = re.search(r"(?m)^(?:from \S+ import|import|def|class) ", prompt)
    texts = [prompt, *reversed(python_blocks(prompt)), prompt[start.start() :] if start else ""]
    for text in (text for text in texts if re.search(rf"\bdef {re.escape(name)}\b", text)):
        for source in (text, f"{text.rstrip()}\n        pass"):  # it may end with the signature
            try:
                statements = parse(source, "prompt")
            except ValueError:
                continue
            # Examples after the function would call it, and leave no place for a body.
            while statements and not isinstance(statements[-1], ast.FunctionDef | ast.ClassDef):
                statements, text = statements[:-1], ""
            is_last = statements and f"def {name}(" in ast.unparse(statements[-1])
            return text if is_last else "", statements
    return "", []


def _cases(column: str, value: object) -> Fields | None:
    """Return `inputs`, `outputs` and perhaps `fn_name`, or None for tests that are Python."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        if not all("input" in each and "output" in each for each in value):
            raise ValueError(f"needs `input` and `output` in each test of `{column}`")
        about = structured(value[0].get("metadata"))
        name = value[0].get("fn_name") or (isinstance(about, dict) and about.get("func_name"))
        listed = {f"{key}s": [each[key] for each in value] for key in ("input", "output")}
        return listed | {"fn_name": name or None}
    if not isinstance(value, dict) and column != "input_output":
        return None
    if not isinstance(value, dict) or not all(
        isinstance(value.get(key), list) for key in ("inputs", "outputs")
    ):
        raise ValueError(f"needs lists of `inputs` and `outputs` in `{column}`: {brief(value)}")
    return value


def _case_suite(column: str, cases: Fields, fields: Fields) -> Suite:
    inputs, outputs = cases["inputs"], cases["outputs"]
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(f"finds {len(inputs)} inputs and {len(outputs)} outputs in `{column}`")
    pairs = list(zip(inputs, outputs, strict=True))
    if not (name := cases.get("fn_name") or fields.get("fn_name")):
        texts = [(_text(given, column), _text(expected, column)) for given, expected in pairs]
        if not any(expected.strip() for _, expected in texts):
            raise ValueError(f"finds no output in `{column}`, so a program that is silent passes")
        return Suite({"kind": "program", "tests": texts})
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"needs a function's name in `fn_name`, not {brief(name)}")
    calls = [_call(given, expected, column) for given, expected in pairs]
    return Suite({"kind": "calls", "tests": calls, "function": name}, [name, "Solution"])


def _text(value: object, column: str) -> str:
    """Some rows give a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int, float) for line in lines):
        raise ValueError(f"needs `fn_name` in `{column}`, or text in place of {brief(value)}")
    texts = [str(Decimal(line) if type(line) is int else line) for line in lines]  # of any length
    return "".join(f"{text}\n" for text in texts) if isinstance(value, list) else texts[0]


def _call(given: object, expected: object, column: str) -> tuple[object, list[object]]:
    """Return the arguments, and the results that pass."""
    if isinstance(given, list):
        # APPS and TACO wrap the result in a list for some sites, and do not say for which.
        is_wrapped = isinstance(expected, list) and len(expected) == 1
        arguments = list(map(_with_integer_keys, given))
        return arguments, [expected, *expected] if is_wrapped else [expected]  # type: ignore[misc]
    try:  # LiveCodeBench has a line of JSON for each argument
        if isinstance(given, str):
            lines = [line for line in given.split("\n") if line.strip()]
            result = _json(expected) if isinstance(expected, str) else expected
            return [_json(line) for line in lines], [result]
    except ValueError:
        pass
    raise ValueError(f"needs a list of arguments for each test in `{column}`, not {brief(given)}")


def _with_integer_keys(argument: object) -> object:
    """JSON has only text for keys, and APPS's harness turns them back like this."""
    if isinstance(argument, dict) and all(
        re.fullmatch(r"0|-?[1-9][0-9]{0,99}", str(key)) for key in argument
    ):
        return {int(key): value for key, value in argument.items()}
    return argument
