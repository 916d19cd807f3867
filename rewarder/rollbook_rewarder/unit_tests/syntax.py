"""Questions about the tests' Python, which is parsed here and never run."""

import ast
import builtins
import symtable
import warnings
from collections.abc import Iterable

Block = list[ast.stmt]
Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom
BUILT_IN = {*vars(builtins), "__file__"}


def parse(source: str, column: str) -> Block:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            compile(source, column, "exec", dont_inherit=True)
            return ast.parse(source).body
    except SyntaxError as error:
        raise ValueError(f"cannot read `{column}`, line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"cannot read `{column}`: {error or 'it is nested too deep'}") from None


def source_of(block: Block) -> str:
    return "\n".join(map(ast.unparse, block))


def walk(block: Iterable[ast.AST]) -> Iterable[ast.AST]:
    return (node for statement in block for node in ast.walk(statement))


def names_in(block: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in walk(block) if isinstance(node, ast.Name)}


def global_names(block: Block) -> tuple[set[str], set[str]]:
    """Return the global names that are read, and those that are bound."""
    top = symtable.symtable(source_of(block), "tests", "exec")
    read, bound, tables = set(), set(), [top]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is top or symbol.is_global():
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
                if symbol.is_referenced():
                    read.add(symbol.get_name())
    return read, bound


def free_names(block: Block) -> set[str]:
    """Return the global names that are read and never bound, without the built-ins."""
    read, bound = global_names(block)
    return read - bound - BUILT_IN


def asserts(block: Iterable[ast.AST], asserting: set[str]) -> bool:
    """`asserting` names the functions and classes that are known to."""
    for node in walk(block):
        match node:
            case ast.Assert(ast.Constant(value)) if value:
                pass  # HumanEval's `assert True` earns no share
            case ast.Assert() | ast.Raise():
                return True
            case ast.Attribute(attr=name) if name.startswith("assert"):
                return True
            case ast.Attribute(attr="fail" | "raises"):
                return True
            case ast.Name(name) if name in asserting or name.startswith("assert"):
                return True
    return False
