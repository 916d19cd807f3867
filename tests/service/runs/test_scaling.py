"""Several learner ranks behind `rollbook train`."""

import pytest
import transformers

from tests.support import local_workers, sabotage
from tests.support.models import make_model

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.cluster
@pytest.mark.parametrize(
    "layout", ["learner.ranks=2", "learner.ranks=2 learner.strategy=deepspeed"]
)
def test_two_ranks_learn_end_to_end(project, layout):
    shown = project.train(*layout.split(), "learner.max_steps=12")
    assert "ranks=2" in shown
    (before,), (after,) = project.sql("SELECT reward FROM evals ORDER BY step")
    assert after > before + 0.15
    [(checked, gap)] = project.sql("SELECT count(logprob_gap), max(logprob_gap) FROM steps")
    assert checked == 12
    assert gap < 1e-4
    assert "Every check holds" in project.run("verify")
    project.run("export", "model")
    _, report = transformers.AutoModelForCausalLM.from_pretrained("model", output_loading_info=True)
    assert not any(report.values())


def test_a_run_changes_its_layout_and_outlives_a_rank(project, monkeypatch):
    model = make_model(project.folder / "moe", "qwen3_moe", **HEADS)
    common = [f"model.name={model}", "data.eval=null", "learner.output_router_logits=true"]
    common += ["learner.save_steps=2", "sampler.max_staleness=0"]
    project.train(*common, "learner.max_steps=2", "learner.tp_size=2")
    local_workers.install(monkeypatch, sabotage.kill_the_second_rank_once)
    assert "Replacing the learner" in project.train(*common, "learner.ep_size=2")
    project.train(*common, "run.name=alone")
    project.run("branch", "toy.yaml", "--step", 2, "--name", "unsplit", *common)

    metrics = "SELECT value FROM metrics WHERE name = '{}' ORDER BY step"
    norms = [project.sql(metrics.format("grad_norm"), run=run) for run in ("toy", "alone")]
    assert [n for (n,) in norms[0]] == pytest.approx([n for (n,) in norms[1]], rel=1e-3)
    branched = project.sql(metrics.format("grad_norm"), run="unsplit")
    assert [n for (n,) in branched] == pytest.approx([n for (n,) in norms[1][2:]], rel=1e-3)
    assert all(1 <= load <= 2 for (load,) in project.sql(metrics.format("router/max_load")))
    assert set(project.sql(metrics.format("router/replayed"))) == {(1,)}
    assert all(share < 1e-3 for (share,) in project.sql(metrics.format("router/disagreement")))
    assert "Every check holds" in project.run("verify", "--run", "toy")
