"""Calling the tests that are only defined, in place of unittest's or pytest's runner.

A runner records a failure and goes on, so the suite's own is dropped, and each test is called.
"""

import ast
import re
import warnings

from rollbook_rewarder.unit_tests.syntax import (
    Block,
    Function,
    Import,
    asserts,
    global_names,
    names_in,
    source_of,
    walk,
)

_RUNNER = re.compile(
    r"\w*TestRunner|\w*TestLoader|TestSuite|TestResult|makeSuite|loadTestsFrom\w+|addTests?"
)
_MAINS = {"unittest.main", "pytest.main"}
_RESULTS = {"wasSuccessful", "failures", "errors", "testsRun"}
_UNRUN_HOOKS = re.compile(r"(?:setup|teardown)_(?:class|function|module)|setUpModule")


def without_runners(blocks: list[Block]) -> list[Block]:
    """Run what is under `if __name__ == "__main__"`, but not `unittest.main()` and its like."""
    blocks = [_unguarded(block) for block in blocks]
    statements = [statement for block in blocks for statement in block]
    mains = _MAINS | _imported_as(statements, "main")
    imports = [each for each in statements if isinstance(each, Import)]
    has_unittest = "unittest" in source_of([*imports]) or "unittest" in names_in(statements)
    dropped: set[str] = set()  # the names of runners, and of what they have made

    def is_kept(statement: ast.stmt) -> bool:
        if any(isinstance(node, ast.ClassDef) for node in ast.walk(statement)):
            return True
        words = _words(statement)
        is_runner = bool(words & mains) or (has_unittest and any(map(_RUNNER.fullmatch, words)))
        if not is_runner and not dropped:
            return True
        read, bound = global_names([statement])
        if not is_runner and not read & dropped:
            dropped.difference_update(bound)
            return True
        if asserts([statement], set()) and not words & _RESULTS:
            line = ast.unparse(statement).partition("\n")[0][:60]
            raise ValueError(f"cannot tell the tests from their runner in: {line}")
        dropped.update(bound)
        return False

    return [list(filter(is_kept, block)) for block in blocks]


def with_calls(blocks: list[Block], entry_point: str | None) -> tuple[list[Block], Block]:
    """Add a block for each test that is only defined. Also return what binds `check`'s argument."""
    statements = [statement for block in blocks for statement in block]
    used, classes = names_in(statements), _Classes(statements)
    _refuse_what_would_not_run(statements, used, classes)
    others = [each for each in statements if not getattr(each, "name", "").startswith("test")]
    # A loop of the suite's own may call each test, and only print its failure.
    may_hide = any(isinstance(node, ast.ExceptHandler) for node in walk(others))
    calls: list[Block] = []
    binding: Block = []
    for each in statements:
        if isinstance(each, ast.ClassDef):
            calls += [ast.parse(call).body for call in classes.calls(each)]
        elif not isinstance(each, Function):
            continue
        elif each.name in used:
            if may_hide and each.name.startswith("test") and not each.args.args:
                calls.append(ast.parse(f"{each.name}()").body)
        elif each.name == "check" and len(each.args.args) == 1:
            if not entry_point:
                raise ValueError("needs `entry_point`, the function that `check` is to be given")
            if _can_be_inlined(each):
                binding = ast.parse(f"{each.args.args[0].arg} = {entry_point}").body
                calls += [[statement] for statement in each.body]
            else:
                calls.append(ast.parse(f"check({entry_point})").body)
        elif each.name.startswith("test") or each.name == "check":
            _refuse_fixtures(each, 0)
            calls.append(ast.parse(f"{each.name}()").body)
    return [*blocks, *calls], binding


class _Classes:
    """The suite's classes, with what they inherit from each other."""

    def __init__(self, statements: Block) -> None:
        self._cases = _imported_as(statements, "TestCase")
        self._methods: dict[str, dict[str, Function]] = {}
        for each in statements:
            if isinstance(each, ast.ClassDef):
                methods: dict[str, Function] = {}
                for base in reversed(each.bases):
                    methods |= self._methods.get(ast.unparse(base), {})
                own = {x.name: x for x in each.body if isinstance(x, Function)}
                self._methods[each.name] = methods | own
                if self.is_case(each):
                    self._cases.add(each.name)

    def is_case(self, owner: ast.ClassDef) -> bool:
        bases = map(ast.unparse, owner.bases)
        return any(base in self._cases or base.endswith("TestCase") for base in bases)

    def calls(self, owner: ast.ClassDef) -> list[str]:
        name, methods = owner.name, self._methods[owner.name]
        tests = [each for each in methods if each.startswith("test")]
        if self.is_case(owner):
            tests = tests or [each for each in methods if each == "runTest"]
            # `debug` raises where `run` would only record.
            calls = [f"{name}.setUpClass()\n{name}({test!r}).debug()" for test in tests]
        elif name.startswith("Test") and not _takes_arguments(methods.get("__init__")):
            calls = [_as_pytest_calls(name, test, methods) for test in tests]
        else:
            return []
        for test in tests:
            _refuse_fixtures(methods[test], 1)
        return calls


def _as_pytest_calls(owner: str, test: str, methods: dict[str, Function]) -> str:
    def hook(name: str) -> str:
        argument = f"_case.{test}" if _takes_arguments(methods.get(name)) else ""
        return f"_case.{name}({argument})" if name in methods else "pass"

    return (
        f"_case = {owner}()\n{hook('setup_method')}\n"
        f"try: _case.{test}()\nfinally: {hook('teardown_method')}"
    )


def _takes_arguments(method: Function | None) -> bool:
    return method is not None and len(method.args.args) - len(method.args.defaults) > 1


def _unguarded(block: Block) -> Block:
    kept: Block = []
    for statement in block:
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name("__name__"))):
                kept += _unguarded(statement.body)
            case ast.Expr(ast.Compare()):
                raise ValueError(f"has a test without `assert`: {ast.unparse(statement)[:60]}")
            case ast.Assert(ast.Tuple(elts=[_, *_])):
                raise ValueError(f"has a test that cannot fail: {ast.unparse(statement)[:60]}")
            case _:
                kept.append(statement)
    return kept


def _words(statement: ast.stmt) -> set[str]:
    """Return its names and attributes, and each pair such as `unittest.main`."""
    words = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            words.add(node.id)
        elif isinstance(node, ast.Attribute):
            words |= {node.attr, f"{getattr(node.value, 'id', '')}.{node.attr}"}
    return words


def _imported_as(statements: Block, name: str) -> set[str]:
    imports = [x for x in statements if isinstance(x, ast.ImportFrom) and x.module == "unittest"]
    return {x.asname or name for each in imports for x in each.names if x.name == name}


def _can_be_inlined(function: Function) -> bool:
    """Then each of its assertions is a test of its own, which a share can count."""
    if isinstance(function, ast.AsyncFunctionDef):
        raise ValueError("cannot run `check`, which is async")
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source_of(function.body), "check", "exec", dont_inherit=True)
    except SyntaxError:  # it has `return` or `nonlocal`
        return False
    return True


def _refuse_what_would_not_run(statements: Block, used: set[str], classes: _Classes) -> None:
    for node in walk(statements):
        if isinstance(node, ast.ClassDef) and node not in statements and classes.is_case(node):
            raise ValueError(f"cannot run `{node.name}`: a TestCase must be at the top level")
        if isinstance(node, Function) and node.name not in used:
            is_automatic = any("autouse" in ast.unparse(each) for each in node.decorator_list)
            if is_automatic or _UNRUN_HOOKS.fullmatch(node.name):
                raise ValueError(f"cannot run `{node.name}`. Use `setUp` or `setup_method`")


def _refuse_fixtures(test: Function, arguments: int) -> None:
    is_lazy = any(isinstance(x, ast.Expr) and isinstance(x.value, ast.Yield) for x in test.body)
    has_fixtures = len(test.args.args) - len(test.args.defaults) > arguments
    if has_fixtures or test.decorator_list or is_lazy or isinstance(test, ast.AsyncFunctionDef):
        raise ValueError(
            f"cannot run `{test.name}`: a test may have no fixture or decorator, and not be async"
        )
