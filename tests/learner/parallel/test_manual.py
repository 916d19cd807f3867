import re
from pathlib import Path

from tests.learner.parallel.cases import FAMILIES, MATRIX, TABLE


def test_the_support_table_says_what_is_tested():
    manual = (Path(__file__).parents[3] / "docs/reference/scaling.md").read_text()
    rows = re.findall(r"^\| (.+?) \| ([✓-]) \| ([✓-]) \| ([✓-]) \|$", manual, re.MULTILINE)

    def cell(layout, family):
        cases = [case for case in MATRIX if (case.layout, case.family) == (layout, family)]
        return "✓" if any(not case.model for case in cases) else "-"

    assert rows == [(name, *(cell(each, f) for f in FAMILIES)) for name, each in TABLE.items()]


def test_every_layout_is_compared_under_both_losses_and_with_an_adapter():
    for name, layout in TABLE.items():
        cases = [case for case in MATRIX if case.layout == layout]
        losses = {case.objective.get("loss", "GRPO") for case in cases if not case.model}
        assert losses == {"GRPO", "GSPO"}, name
        assert any(case.model.get("use_peft") for case in cases), name
