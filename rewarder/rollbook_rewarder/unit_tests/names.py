"""Whose each name is that the tests use and do not define: the solution's, or the checker's own.

Whoever defines a name decides what it does. So a module or a well-known helper is imported for the
tests, and where the task says what the solution is, nothing else is taken from it unasked.
"""

import ast
import math
import re
import sys
from collections.abc import Set

from rollbook_rewarder.unit_tests.syntax import BUILT_IN, Block, free_names, names_in, walk

_MODULES = {*sys.stdlib_module_names, "numpy", "pytest"}
# Tests often count on the reference solution to have imported these.
_HELPERS = {"np": "import numpy as np", "pd": "import pandas as pd"} | {
    name: f"from {module} import {name}"
    for module, names in {
        "collections": ("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"),
        "copy": ("deepcopy",),
        "decimal": ("Decimal",),
        "fractions": ("Fraction",),
        "math": ("isclose", "isnan", "fabs", "inf", "nan", "pi"),
        "typing": ("Any", "Dict", "List", "Optional", "Set", "Tuple", "Union"),
    }.items()
    for name in names
}
_FALLBACKS = {x: f"from math import {x}" for x in dir(math) if x[0] != "_"} | _HELPERS


def divide_names(
    whole: Block, required: set[str], prompt: str, hints: str, packages: Set[str]
) -> tuple[list[str], set[str]]:
    """Return the imports that the tests lack, and the names to take from the solution."""
    free = free_names(whole) - required
    owners = (node.value for node in walk(whole) if isinstance(node, ast.Attribute))
    modules = free & {x.id for x in owners if isinstance(x, ast.Name)} & (_MODULES | packages)
    known = (free - modules) & _FALLBACKS.keys()
    wanted = free - modules - known
    stars = {x.module for x in whole if isinstance(x, ast.ImportFrom) and x.names[0].name == "*"}
    if not required or "solution" in stars:
        wanted |= _asked_for(known, whole, hints, modules)
        if not wanted and not required:
            wanted = known - _HELPERS.keys() or known
    elif unasked := {name for name in wanted if not re.search(rf"\b{name}\b", prompt)}:
        if not stars:  # or one of those imports may have it
            raise ValueError(
                f"has tests that use `{min(unasked)}`, which they do not define and the prompt "
                "does not mention. Define or import it in the tests"
            )
        wanted -= unasked
    imports = [f"import {name}" for name in modules] + [_FALLBACKS[x] for x in known - wanted]
    return sorted(imports), wanted | required


def named_built_ins(block: Block, hints: str) -> set[str]:
    """Return the built-in that the tests call and the task asks for by name, if any."""
    calls = (node.func for node in walk(block) if isinstance(node, ast.Call))
    names = [each.id for each in calls if isinstance(each, ast.Name) and each.id in BUILT_IN]
    defined = [name for name in names if re.search(rf"\bdef {name}\b", hints)]
    return set((defined or [x for x in names if re.search(rf"`{x}`|\b{x}\(", hints)])[-1:])


def _asked_for(known: set[str], whole: Block, hints: str, modules: set[str]) -> set[str]:
    """Return those, such as `gcd`, that the task defines, or that are all an assertion tries."""
    asked = {name for name in known if re.search(rf"\b(?:def|class) {name}\b", hints)}
    if functions := known - _HELPERS.keys():
        for node in walk(whole):
            if isinstance(node, ast.Assert):
                tried = names_in([node.test]) - BUILT_IN - modules - _HELPERS.keys()
                asked |= tried & functions if len(tried) == 1 else set()
    return asked
