"""An evaluation on an environment by name, with no task file."""

from pathlib import Path

GYMS = Path(__file__).parents[2] / "sampler" / "environments" / "gyms.py"
SEEDS = ("data.train=builtin:seeds(size=20)", "data.eval=builtin:seeds(size=4)")


def test_an_evaluation_needs_only_the_environments_name(project):
    dice = f"sampler.environment=gymnasium:{GYMS}:Dice-v0(sides=1000000)"
    twice = ("sampler.num_generations_eval=2", "sampler.max_turns=2")
    project.run("eval", "toy.yaml", *SEEDS, dice, "rewards=[environment]", *twice)
    assert project.sql("SELECT tasks FROM evals") == [(4,)]
    rolls = project.sql(
        "SELECT task_id, observation FROM turns JOIN trajectories USING (trajectory_id) "
        "WHERE turn = 1 AND observation IS NOT NULL GROUP BY 1, 2"
    )
    assert len(rolls) == len(dict(rolls)) == len({roll for _, roll in rolls}) == 4


def test_seeds_without_an_environment_are_refused(project):
    assert "needs sampler.environment" in project.refusal("train", "toy.yaml", *SEEDS)
