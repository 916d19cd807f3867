import re
from pathlib import Path

from tests.learner.parallel.cases import FAMILIES, MATRIX, TABLE


def test_the_support_table_says_what_is_tested():
    manual = (Path(__file__).parents[3] / "docs/reference/scaling.md").read_text()
    rows = re.findall(r"^\| (.+?) \| ([✓-]) \| ([✓-]) \| ([✓-]) \|$", manual, re.MULTILINE)

    def mark(layout, family):
        cases = [case for case in MATRIX if (case.layout, case.family) == (layout, family)]
        losses = {case.objective.get("loss") for case in cases if not case.model}
        return "✓" if losses == {"GRPO", "GSPO"} and any(case.model for case in cases) else "-"

    assert rows == [(name, *(mark(each, f) for f in FAMILIES)) for name, each in TABLE.items()]
