"""Making one solution of a reply's blocks: which of them it is, and what it needs of the others.

Only the code's form decides. Nothing is run to find out, so a reply never has a second try.
"""

from __future__ import annotations

import _ast  # `ast` is slow to import
import builtins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from types import CodeType
    from typing import Any

# Of one block: its texts as a module, those as the body of the prompt's function, and whether a
# fence closes it. The likeliest texts are first.
Readings = tuple[list[str], list[str], bool]

_FUNCTIONS = (_ast.FunctionDef, _ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, _ast.ClassDef)
_IMPORTS = (_ast.Import, _ast.ImportFrom)
_READS = {"input", "stdin", "open", "read", "FileIO"}
_WRITES = {"print", "stdout", "write", "writelines"}
_ALWAYS_NEEDED = {"*", "setrecursionlimit"}
_NOTHING, _PERHAPS, _PART, _WHOLE = range(4)  # how much of a solution a block is


class _Block:
    def __init__(self, text: str, number: int, is_closed: bool) -> None:
        self.text, self.number, self.is_closed = text, number, is_closed
        self.code = _compile(text)
        self.body: list[Any] = _compile(text, _ast.PyCF_ONLY_AST).body
        self.bound = {name for each in self.body for name in _bound(each)}


def assemble(
    reply: list[Readings], names: list[str], wanted: Iterable[str] = ()
) -> tuple[list[CodeType], CodeType]:
    """Return the statements to run first, and the solution.

    It defines one of `names`, or without any it is a program. Tests use the `wanted` names.
    """
    if len(reply) == 1 and len(reply[0][0]) == 1 and not reply[0][1]:
        return [], _compile(reply[0][0][0])
    modules = [_first(texts, n, is_closed) for n, (texts, _, is_closed) in enumerate(reply)]
    blocks = [block for block in modules if block]
    best, best_rank = None, (False, -1, False)
    for number, (block, (_, bodies, is_closed)) in enumerate(zip(modules, reply, strict=True)):
        level = _NOTHING
        if block:
            level = _function_level(block, names) if names else _program_level(block, blocks)
        if level == _NOTHING and (filled := _first(bodies, number, is_closed)):
            # What is no module has a `return`. What is one may also be an example of use.
            block, level = filled, _PERHAPS if block else _PART
        if block:
            rank = level >= _PART and not _is_sketch(block), level, is_closed
            if rank > best_rank or (best and rank == best_rank and not _quotes(block, best, names)):
                best, best_rank = block, rank
    if best is None or (best_rank[1] == _NOTHING and len(blocks) < len(reply) and names):
        # Say what is wrong with the block that was meant.
        broken = [each for each, block in zip(reply, modules, strict=True) if not block]
        _compile((broken[-1][1] or broken[-1][0])[0])
    assert best is not None
    borrowed = _borrowed(best, blocks, set(wanted))
    return [_compile(_ast.Module([each], [])) for each in borrowed], best.code


def _compile(source: Any, flags: int = 0) -> Any:
    return compile(source, "<solution>", "exec", flags, dont_inherit=True)


def _first(texts: list[str], number: int, is_closed: bool) -> _Block | None:
    for text in texts:
        try:
            return _Block(text, number, is_closed)
        except (SyntaxError, ValueError):
            continue
    return None


def _function_level(block: _Block, names: list[str]) -> int:
    functions = [each for each in block.body if isinstance(each, _FUNCTIONS)]
    methods = {x.name for x in functions if [each.arg for each in x.args.args[:1]] == ["self"]}
    return _WHOLE if (block.bound - methods).intersection(names) else _NOTHING


def _program_level(block: _Block, blocks: list[_Block]) -> int:
    if (reached := _reached(block.body)) & _READS and reached & _WRITES:
        return _WHOLE
    reached = _reached([*_borrowed(block, blocks, set()), *block.body])
    if not reached & _WRITES:
        return _NOTHING
    return _PART if reached & _READS else _PERHAPS


def _reached(body: list[Any]) -> set[str]:
    """Return the names and attributes that running these statements may come to."""
    definitions = {each.name: each for each in body if isinstance(each, _DEFINITIONS)}
    waiting = [each for each in body if not isinstance(each, _DEFINITIONS)]
    reached: set[str] = set()
    while waiting:
        for node in _walk([waiting.pop()]):
            if isinstance(getattr(node, "ctx", None), _ast.Load):
                reached.add(name := getattr(node, "id", None) or getattr(node, "attr", ""))
                if name in definitions:
                    waiting.append(definitions.pop(name))
    return reached


def _is_sketch(block: _Block) -> bool:
    """Whether its functions are empty, or one has `...` for a part."""
    bodies = [node.body for node in _walk(block.body) if isinstance(node, _FUNCTIONS)]
    statements = [each for body in bodies for each in body]
    values = [each.value for each in statements if isinstance(each, _ast.Expr)]
    constants = [each.value for each in values if isinstance(each, _ast.Constant)]
    idle = len(constants) + sum(isinstance(each, _ast.Pass) for each in statements)
    return ... in constants or 0 < idle == len(statements)


def _quotes(block: _Block, earlier: _Block, names: list[str]) -> bool:
    """Whether it only repeats a part of an earlier block, as an explanation does."""
    part, whole = (
        [code for line in each.text.split("\n") if (code := line.partition("#")[0].rstrip())]
        for each in (block, earlier)
    )
    ours, theirs = ("\n".join(["", *("".join(x.split()) for x in y), ""]) for y in (part, whole))
    if (found := theirs.find(ours)) < 0:
        return False
    following = whole[theirs.count("\n", 0, found) + len(part) :]
    # A function that is repeated to its end can stand alone.
    return not names or any(line[0].isspace() for line in following[:1])


def _borrowed(chosen: _Block, blocks: list[_Block], wanted: set[str]) -> list[Any]:
    """Return the statements of other blocks that make what a block uses and does not define."""
    earlier = [each for each in blocks if each.number < chosen.number]
    nearest = [*reversed(earlier), *(each for each in blocks if each.number > chosen.number)]
    waiting = _free(chosen.body) | wanted | _ALWAYS_NEEDED
    settled, taken = chosen.bound - {"*"}, {}
    while waiting := waiting - settled:
        settled.add(name := waiting.pop())
        block = next((each for each in nearest if name in each.bound), None)
        for place, statement in enumerate(block.body if block else ()):
            if block and (name in _bound(statement) or name in _changed(statement)):
                taken[not isinstance(statement, _IMPORTS), block.number, place] = statement
                waiting |= _free([statement])
    return [taken[key] for key in sorted(taken)]


def _bound(statement: Any) -> set[str]:
    """Return the global names that a statement gives a value."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, _IMPORTS):
        return {(each.asname or each.name).partition(".")[0] for each in statement.names}
    if isinstance(statement, _ast.Name):
        return {statement.id} if isinstance(statement.ctx, _ast.Store) else set()
    if isinstance(statement, _ast.Attribute):
        return _ALWAYS_NEEDED & {statement.attr}
    if isinstance(statement, _ast.comprehension) or _is_main_guard(statement):
        return set()
    return {name for child in _children(statement) for name in _bound(child)}


def _changed(statement: Any) -> set[str]:
    """Return the names whose objects it fills, as in `table[n] = 1` or `table.append(1)`."""
    if isinstance(statement, _DEFINITIONS) or _is_main_guard(statement):
        return set()
    found = set()
    for node in _walk([statement]):
        if isinstance(node, _ast.Expr) and isinstance(node.value, _ast.Call):
            target = getattr(node.value.func, "value", None)
        elif isinstance(getattr(node, "ctx", None), _ast.Store):
            target = getattr(node, "value", None)
        else:
            continue
        while isinstance(target, _ast.Subscript):
            target = target.value
        # What an example does with `sys`, such as to leave, is no part of a table.
        if isinstance(target, _ast.Name) and target.id not in ("sys", "os", "unittest"):
            found.add(target.id)
    return found


def _free(body: list[Any], local: frozenset[str] = frozenset()) -> set[str]:
    """Return the names that are read and belong to no function around them."""
    found = set()
    for node in body:
        if isinstance(node, _ast.Name) and isinstance(node.ctx, _ast.Load):
            found.add(node.id)
        inner = local
        if isinstance(node, (*_FUNCTIONS, _ast.Lambda)):
            inner |= {each.arg for each in _walk([node.args]) if isinstance(each, _ast.arg)}
            inner |= {name for each in _children(node) for name in _bound(each)}
            inner -= {x for y in _walk([node]) if isinstance(y, _ast.Global) for x in y.names}
        for each in getattr(node, "generators", ()):
            inner |= _bound(each.target)
        found |= _free(list(_children(node)), inner)
    return {name for name in found - local if not hasattr(builtins, name)}


def _is_main_guard(node: Any) -> bool:
    left = getattr(node.test, "left", None) if isinstance(node, _ast.If) else None
    return getattr(left, "id", "") == "__name__"


def _children(node: Any) -> Iterator[Any]:
    for field in node._fields:
        value = getattr(node, field, None)
        yield from (
            x for x in (value if isinstance(value, list) else [value]) if isinstance(x, _ast.AST)
        )


def _walk(body: list[Any]) -> list[Any]:
    nodes = list(body)
    for node in nodes:  # which grows meanwhile
        nodes.extend(_children(node))
    return nodes
