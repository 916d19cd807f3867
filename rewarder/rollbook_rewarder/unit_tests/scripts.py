"""Tests that are written in Python: cutting them into single tests, and finding what they call.

A name that the tests use and do not define is the solution's. Built-ins, the standard library and
the helpers in a HumanEval prompt are the checker's own, so that a solution cannot replace them.
"""

import ast
import builtins
import re
import symtable
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Block = list[ast.stmt]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_BUILT_IN = {*vars(builtins), "__file__"}
# Tests often count on the reference solution to have imported these.
_WELL_KNOWN = {"np": "import numpy as np"} | {
    name: f"from {module} import {name}"
    for module, names in {
        "collections": ("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"),
        "copy": ("deepcopy",),
        "decimal": ("Decimal",),
        "fractions": ("Fraction",),
        "math": ("isclose", "isnan", "fabs", "inf", "nan"),
    }.items()
    for name in names
}


@dataclass(frozen=True)
class Script:
    preamble: str  # imports, the prompt's code and helper classes, which both processes run
    setup: str
    tests: list[str]
    wanted: list[str]  # the names to take from the solution
    required: list[str]  # those of them that the preamble or a built-in may not stand in for
    shared: list[str]  # the helper classes, whose instances are copied
    imports: list[str]  # the top-level modules that the preamble needs


def parse(source: str, column: str) -> Block:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            compile(source, column, "exec", dont_inherit=True)
            return ast.parse(source).body
    except SyntaxError as error:
        raise ValueError(f"cannot read `{column}`, line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"cannot read `{column}`: {error or 'it is nested too deep'}") from None


def read_script(
    blocks: Sequence[Block], setup: Block, stub: Block, entry_point: str | None, hints: str
) -> Script:
    """Each block is at most one test. `hints` is text that may name the function to write."""
    required = _free_names(_source(parse(entry_point or "", "entry_point")))
    if entry_point and entry_point.isidentifier():
        required.add(entry_point)
    blocks = [_without_runners(block) for block in blocks]
    everything = [*setup, *(statement for block in blocks for statement in block)]
    required |= {each.name for each in _from_solution(everything)}
    if own := required & {each.name for each in everything if isinstance(each, _DEFINITIONS)}:
        raise ValueError(f"has tests that define `{min(own)}` themselves, so they test no solution")
    blocks, binding = _with_calls(blocks, entry_point)
    preamble = [*stub, *(each for each in everything if _is_own_import(each))]
    preamble.sort(key=lambda each: getattr(each, "module", None) != "__future__")
    # Beside the tests, a class with methods or constants may be a reference solution.
    offered = [each for each in everything if each in setup or _only_holds_data(each)]
    preamble += _helper_classes(offered, preamble)

    def rest(block: Block) -> Block:
        return [x for x in block if x not in preamble and not _imports_solution(x)]

    aliases = [f"{x.asname} = {x.name}" for x in _from_solution(everything) if x.asname]
    setup = [*ast.parse("\n".join(aliases)).body, *rest(setup), *binding]
    tests = _tests([rest(block) for block in blocks], everything)
    whole = [*preamble, *setup, *(statement for test in tests for statement in test)]
    free = _free_names(_source(whole)) | required
    known = {name: f"import {name}" for name in free & _modules_used(whole)}
    if others := free - known.keys() - _WELL_KNOWN.keys():
        known |= {name: _WELL_KNOWN[name] for name in free & _WELL_KNOWN.keys()}
    preamble += [ast.parse(line).body[0] for name, line in known.items() if name not in required]
    wanted = (free - known.keys()) | required
    if not (others or wanted):  # MBPP asks for a `sum` of its own
        wanted = required = _named_built_ins(whole, hints)
    if not wanted:
        raise ValueError("has tests that call nothing of the solution's")
    classes = {each.name for each in preamble if isinstance(each, ast.ClassDef)}
    return Script(
        _source(preamble),
        _source(setup),
        [_source(test) for test in tests],
        sorted(wanted),
        sorted(required),
        sorted(classes - required),
        sorted(_imported(preamble)),
    )


def _source(block: Block) -> str:
    return "\n".join(map(ast.unparse, block))


def _walk(block: Iterable[ast.stmt]) -> Iterable[ast.AST]:
    return (node for statement in block for node in ast.walk(statement))


def _without_runners(block: Block) -> Block:
    """Run what is under `if __name__ == "__main__"`, but not `unittest.main()` and its like."""
    kept: Block = []
    for statement in block:
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name("__name__"))):
                kept += _without_runners(statement.body)
            case ast.Expr() if re.search(r"\b(?:unittest|pytest)\.main\(", ast.unparse(statement)):
                pass
            case ast.Expr(ast.Compare()):
                raise ValueError(f"has a test without `assert`: {ast.unparse(statement)[:60]}")
            case ast.Assert(ast.Tuple(elts=[_, *_])):
                raise ValueError(f"has a test that cannot fail: {ast.unparse(statement)[:60]}")
            case _:
                kept.append(statement)
    return kept


def _with_calls(blocks: list[Block], entry_point: str | None) -> tuple[list[Block], Block]:
    """Call the tests that are only defined. Also return what binds `check`'s argument."""
    statements = [statement for block in blocks for statement in block]
    used = {node.id for node in _walk(statements) if isinstance(node, ast.Name)}
    calls: list[Block] = []
    binding: Block = []
    for each in statements:
        if isinstance(each, ast.ClassDef) and each.name not in used:
            calls += [ast.parse(call).body for call in _method_calls(each)]
        elif not isinstance(each, _FUNCTIONS) or each.name in used:
            continue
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


def _can_be_inlined(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Then each of its assertions is a test of its own, which a share can count."""
    if isinstance(function, ast.AsyncFunctionDef):
        raise ValueError("cannot run `check`, which is async")
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(_source(function.body), "check", "exec", dont_inherit=True)
    except SyntaxError:  # it has `return` or `nonlocal`
        return False
    return True


def _method_calls(owner: ast.ClassDef) -> list[str]:
    is_unittest = any(ast.unparse(base).endswith("TestCase") for base in owner.bases)
    calls = []
    for method in owner.body if is_unittest or owner.name.startswith("Test") else ():
        if isinstance(method, _FUNCTIONS) and method.name.startswith("test"):
            _refuse_fixtures(method, 1)
            if is_unittest:  # `debug` raises where `run` would only record
                calls.append(f"{owner.name}.setUpClass()\n{owner.name}({method.name!r}).debug()")
            else:
                calls.append(f"{owner.name}().{method.name}()")
    return calls


def _refuse_fixtures(test: ast.FunctionDef | ast.AsyncFunctionDef, arguments: int) -> None:
    is_lazy = any(isinstance(x, ast.Expr) and isinstance(x.value, ast.Yield) for x in test.body)
    has_fixtures = len(test.args.args) - len(test.args.defaults) > arguments
    if has_fixtures or test.decorator_list or is_lazy or isinstance(test, ast.AsyncFunctionDef):
        raise ValueError(
            f"cannot run `{test.name}`: a test may have no fixture or decorator, and not be async"
        )


def _tests(blocks: list[Block], everything: Block) -> list[Block]:
    """Join each block that asserts nothing to the next that does."""
    asserting: set[str] = set()
    definitions = [x for x in _walk(everything) if isinstance(x, _DEFINITIONS)]
    while new := {x.name for x in definitions if _asserts(x.body, asserting)} - asserting:
        asserting |= new
    tests: list[Block] = []
    waiting: Block = []
    for block in blocks:
        waiting += block
        if _asserts([each for each in block if not isinstance(each, _DEFINITIONS)], asserting):
            tests.append(waiting)
            waiting = []
    if not tests:
        raise ValueError("has no test that asserts anything and is run")
    tests[-1] += waiting
    return tests


def _asserts(block: Block, asserting: set[str]) -> bool:
    for node in _walk(block):
        match node:
            case ast.Assert(ast.Constant(value)) if value:
                pass  # HumanEval's `assert True` earns no share
            case ast.Assert() | ast.Raise():
                return True
            case ast.Attribute(attr=name) if name.startswith("assert") or name in (
                "fail",
                "raises",
            ):
                return True
            case ast.Name(name) if name in asserting or name.startswith("assert"):
                return True
    return False


def _imports_solution(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "solution"


def _is_own_import(statement: ast.stmt) -> bool:
    return isinstance(statement, _IMPORTS) and not _imports_solution(statement)


def _from_solution(block: Block) -> list[ast.alias]:
    """Return the names in `from solution import ...`, which pytest-style tests begin with."""
    imports = [x for x in block if isinstance(x, ast.ImportFrom) and _imports_solution(x)]
    return [name for each in imports for name in each.names if name.name != "*"]


def _only_holds_data(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ClassDef) and not any(
        isinstance(each, ast.Assign) or (isinstance(each, _DEFINITIONS) and each.name[:2] != "__")
        for each in statement.body
    )


def _helper_classes(block: Block, preamble: Block) -> Block:
    """Return the classes, such as a tree's node, that hold no test and need only the preamble."""
    found: Block = []
    for each in block:
        if isinstance(each, ast.ClassDef) and not _asserts([each], set()):
            needs = _free_names(_source([*preamble, *found, each])) - _free_names(_source(preamble))
            if not needs and not _method_calls(each):
                found.append(each)
    return found


def _free_names(source: str) -> set[str]:
    """Return the global names that are read and never bound, without the built-ins."""
    top = symtable.symtable(source, "tests", "exec")
    read, bound, tables = set(), set(), [top]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is top or symbol.is_global():
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
                elif symbol.is_referenced():
                    read.add(symbol.get_name())
    return read - bound - _BUILT_IN


def _modules_used(block: Block) -> set[str]:
    owners = (node.value for node in _walk(block) if isinstance(node, ast.Attribute))
    return {each.id for each in owners if isinstance(each, ast.Name)} & sys.stdlib_module_names


def _named_built_ins(block: Block, hints: str) -> set[str]:
    """Return the built-in that the tests call and the task asks for by name, if any."""
    calls = (node.func for node in _walk(block) if isinstance(node, ast.Call))
    names = [each.id for each in calls if isinstance(each, ast.Name) and each.id in _BUILT_IN]
    defined = [name for name in names if re.search(rf"\bdef {name}\b", hints)]
    return set((defined or [x for x in names if re.search(rf"`{x}`|\b{x}\(", hints)])[-1:])


def _imported(block: Block) -> set[str]:
    modules = [x.module or "" for x in block if isinstance(x, ast.ImportFrom)]
    modules += [name.name for x in block if isinstance(x, ast.Import) for name in x.names]
    return {module.partition(".")[0] for module in modules}
