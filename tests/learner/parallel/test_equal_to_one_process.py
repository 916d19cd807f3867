"""Every layout, on real processes, against the same step in one process."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rollbook_core.models.vision.families import BY_MODEL_TYPE
from rollbook_core.types import Ids
from tests.learner.parallel.cases import MATRIX, OTHERS, RESUMED, ROUNDED
from tests.support.families import TITLES, make_family
from tests.support.layouts import launch, run_case
from tests.support.models import FAMILIES, make_model
from tests.support.vision import Studio, make_vlm
from tests.support.weights import read_tensors

# The first test waits for every case. The launch has its own limit for each.
pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]
EXACT = list({case.name: case for case in (*MATRIX, *OTHERS, *RESUMED)}.values())
SPLITTABLE = {"num_attention_heads": 4, "num_key_value_heads": 2}
VARIANTS = {
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_deep": ("qwen3", {"tie_word_embeddings": True, "num_hidden_layers": 4}),
}


def build(folder, family):
    """Return a model's folder, prompts with their pictures, and the pictures' blobs."""
    if family in BY_MODEL_TYPE:
        studio = Studio(make_vlm(folder, family, hidden_size=128, **SPLITTABLE))
        first, second = studio.image(60, 90), studio.image(120, 60, 1)
        messages = [(first, "and", second, "?"), ("Only text",), (second, "?")]
        shown = [tuple(part for part in parts if not isinstance(part, str)) for parts in messages]
        prompts = [studio.prompt(*parts) for parts in messages]
        return folder, list(zip(prompts, shown, strict=True)), studio.blobs
    architecture, changes = VARIANTS.get(family, (family, {}))
    if family in TITLES and family not in FAMILIES:
        make_family(folder, family)
    else:
        make_model(folder, architecture, **SPLITTABLE, **changes)
    prompts: list[Ids] = [np.array([10, 11, 12, *range(30, 30 + n)]) for n in (24, 1, 6)]
    return folder, [(prompt, ()) for prompt in prompts], {}


@pytest.fixture(scope="module")
def compare(request, tmp_path_factory):
    """Launch the selected cases, and return a function from a case to both results."""
    out, alone = tmp_path_factory.mktemp("ranks"), {}
    chosen = [
        i.callspec.params["case"] for i in request.session.items if i.module is request.module
    ]
    cases = list({c.name: c for case in chosen for c in (case.resumes, case) if c}.values())
    models = {name: build(out / name, name) for name in {case.family for case in cases}}
    # DeepSpeed replaces torch's linear function for good, so it comes last.
    ordered = sorted(cases, key=lambda case: (bool(case.resumes), "strategy" in case.layout))
    found = {}
    for size in sorted({case.ranks for case in cases}):
        found |= launch([case for case in ordered if case.ranks == size], models, out)

    def both(case):
        assert not isinstance(found[case.name], str), found[case.name]
        plain = replace(case, layout={})
        if plain.name not in alone:
            alone[plain.name] = run_case(plain, models, out / plain.name)
        return found[case.name], out / case.name, alone[plain.name], out / plain.name

    return both


def error(ours, theirs, keep=""):
    assert ours.keys() == theirs.keys()
    names = [name for name in theirs if name.endswith(keep)]
    assert all(ours[name].dtype == theirs[name].dtype == torch.float32 for name in names)
    left, right = (torch.cat([each[name].flatten() for name in names]) for each in (ours, theirs))
    assert right.norm() > 0
    return ((left - right).norm() / right.norm()).item()


@pytest.mark.parametrize("case", EXACT, ids=lambda case: case.name)
def test_a_layout_takes_the_step_of_one_process(compare, case):
    by_rank, ours, (expected, probe), theirs = compare(case)
    for (outcome, logprobs), _ in by_rank:
        assert outcome.skip_reason is None
        assert outcome.trained_tokens == expected.trained_tokens
        assert outcome.loss == pytest.approx(expected.loss, rel=1e-5, abs=1e-5)
        assert outcome.metrics == pytest.approx(expected.metrics, rel=1e-5, abs=1e-5)
        np.testing.assert_allclose(logprobs, probe, atol=1e-4)
    assert expected.metrics["grad_norm"] > 0.05, "the step is clipped"
    if case.family == "qwen3_moe":
        assert expected.metrics["router/disagreement"] > 0.2, "planted experts are replayed"

    # Adam's first moment is the clipped gradient, as the optimizer really got it.
    moments = [read_tensors(folder, "optimizer") for folder in (ours, theirs)]
    assert error(*moments, "/exp_avg") < 1e-5
    assert error(*moments, "/step") == 0
    largest = max(value.norm() for name, value in moments[1].items() if name.endswith("/exp_avg"))
    for name, value in moments[1].items():  # so that no small tensor hides among the large
        assert (moments[0][name] - value).norm() <= 1e-3 * value.norm() + 1e-6 * largest, name
    weights = [read_tensors(folder / "weights") for folder in (ours, theirs)]
    assert error(*weights) < 1e-5

    files = [file for _, written in by_rank for file in written]
    assert len(files) == len(set(files))
    assert sum(bool(written) for _, written in by_rank) > 1, "the ranks share the writing"


@pytest.mark.parametrize("case", ROUNDED, ids=lambda case: case.name)
def test_bfloat16_computes_over_float32_masters(compare, case):
    _, ours, _, theirs = compare(case)
    assert error(*(read_tensors(each, "optimizer") for each in (ours, theirs)), "/exp_avg") < 0.2
    # An update of 1e-6 is a thousandth of what rounding the weights would change.
    weights = [read_tensors(folder / "weights") for folder in (ours, theirs)]
    assert error(*weights) < 2e-5
