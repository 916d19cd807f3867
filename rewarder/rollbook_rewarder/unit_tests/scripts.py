"""Tests that are written in Python: cutting them into single tests, and what both sides share.

Built-ins, the standard library and the helpers in a HumanEval prompt are the checker's own, so that
a solution cannot replace them.
"""

import ast
from collections.abc import Sequence, Set
from dataclasses import dataclass

from rollbook_rewarder.unit_tests.names import divide_names, named_built_ins
from rollbook_rewarder.unit_tests.runners import with_calls, without_runners
from rollbook_rewarder.unit_tests.syntax import (
    Block,
    Definition,
    Function,
    Import,
    asserts,
    free_names,
    names_in,
    parse,
    source_of,
    walk,
)


@dataclass(frozen=True)
class Script:
    preamble: str  # imports, the prompt's code and helper classes, which both processes run
    setup: str
    tests: list[str]
    wanted: list[str]  # the names to take from the solution
    required: list[str]  # those of them that the preamble or a built-in may not stand in for
    shared: list[str]  # the helper classes, whose instances are copied
    imports: list[str]  # the top-level modules that the preamble needs
    called: list[str]  # the wanted names that are called, and so are no constants
    raised: list[str]  # the errors by which a test fails inside its own `try` or `with`


def read_script(
    blocks: Sequence[Block],
    setup: Block,
    stub: Block,
    entry_point: str | None,
    *,
    prompt: str,
    reference: str,
    packages: Set[str],
) -> Script:
    """Each block is at most one test. `reference` is a solution, which may show what to write."""
    required = free_names(parse(entry_point or "", "entry_point"))
    if entry_point and entry_point.isidentifier():
        required.add(entry_point)
    blocks = without_runners(list(blocks))
    everything = [*setup, *(statement for block in blocks for statement in block)]
    required |= {each.name for each in _from_solution(everything)}
    if own := required & {each.name for each in everything if isinstance(each, Definition)}:
        raise ValueError(f"has tests that define `{min(own)}` themselves, so they test no solution")
    blocks, binding = with_calls(blocks, entry_point)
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
    whole += filter(_imports_all_of_solution, everything)
    hints = f"{prompt}\n{reference}"
    imports, wanted = divide_names(whole, required, prompt, hints, packages)
    preamble += ast.parse("\n".join(imports)).body
    if not wanted:  # MBPP asks for a `sum` of its own
        wanted = required = named_built_ins(whole, hints)
    if not wanted:
        raise ValueError("has tests that call nothing of the solution's")
    classes = {each.name for each in preamble if isinstance(each, ast.ClassDef)}
    return Script(
        source_of(preamble),
        source_of(setup),
        [source_of(test) for test in tests],
        sorted(wanted),
        sorted(required),
        sorted(classes - required),
        sorted(_imported(preamble)),
        sorted(wanted & (_called(whole) | names_in(binding))),
        sorted(_raised(whole)),
    )


def _tests(blocks: list[Block], everything: Block) -> list[Block]:
    """Join each block that asserts nothing to the next that does."""
    asserting: set[str] = set()
    definitions = [x for x in walk(everything) if isinstance(x, Definition)]
    while new := {x.name for x in definitions if asserts([x], asserting)} - asserting:
        asserting |= new
    tests: list[Block] = []
    waiting: Block = []
    for block in blocks:
        waiting += block
        if asserts([each for each in block if not isinstance(each, Definition)], asserting):
            tests.append(waiting)
            waiting = []
    if not tests:
        raise ValueError("has no test that asserts anything and is run")
    tests[-1] += waiting
    return tests


def _imports_solution(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "solution"


def _imports_all_of_solution(statement: ast.stmt) -> bool:
    return _imports_solution(statement) and ast.unparse(statement).endswith("*")


def _is_own_import(statement: ast.stmt) -> bool:
    return isinstance(statement, Import) and not _imports_solution(statement)


def _from_solution(block: Block) -> list[ast.alias]:
    """Return the names in `from solution import ...`, which pytest-style tests begin with."""
    imports = [x for x in block if isinstance(x, ast.ImportFrom) and _imports_solution(x)]
    return [name for each in imports for name in each.names if name.name != "*"]


def _only_holds_data(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ClassDef) and not any(
        isinstance(each, ast.Assign) or (isinstance(each, Definition) and each.name[:2] != "__")
        for each in statement.body
    )


def _helper_classes(block: Block, preamble: Block) -> Block:
    """Return the classes, such as a tree's node, that hold no test and need only the preamble."""
    found: Block = []
    for each in block:
        if isinstance(each, ast.ClassDef) and not asserts([each], set()):
            needs = free_names([*preamble, *found, each]) - free_names(preamble)
            if not needs and not any(
                isinstance(x, Function) and x.name.startswith("test") for x in each.body
            ):
                found.append(each)
    return found


def _called(block: Block) -> set[str]:
    functions = (node.func for node in walk(block) if isinstance(node, ast.Call))
    return {each.id for each in functions if isinstance(each, ast.Name)}


def _raised(block: Block) -> set[str]:
    guarded = (x for node in walk(block) if isinstance(node, ast.Try | ast.With) for x in node.body)
    errors = (node.exc for node in walk(guarded) if isinstance(node, ast.Raise) and node.exc)
    return names_in(each.func if isinstance(each, ast.Call) else each for each in errors)


def _imported(block: Block) -> set[str]:
    modules = [x.module or "" for x in block if isinstance(x, ast.ImportFrom)]
    modules += [name.name for x in block if isinstance(x, ast.Import) for name in x.names]
    return {module.partition(".")[0] for module in modules}
