"""Tasks and variables that the model's chat template cannot show are refused before sampling."""

import shutil

import pytest

from tests.support.templates import opening

TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.fixture
def switched(project, tiny_model):
    folder = shutil.copytree(tiny_model, project.folder / "switched")
    (folder / "chat_template.jinja").write_text(opening("{{ '<think>' if enable_thinking }}"))
    return f"model.name={folder}"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tools": TOOLS}, "leaves out the `tools`"),
        ({"chat_template_kwargs": {"enable_thinkng": True}}, "enable_thinking, not enable_thinkng"),
        ({"documents": [{"title": "a", "text": "b"}]}, "does not read `documents`"),
    ],
)
def test_a_row_that_the_template_would_not_show_is_named(project, switched, columns, message):
    project.write_tasks("train.jsonl", [{"prompt": "a"}, {"prompt": "b"} | columns])
    refusal = project.refusal("train", "toy.yaml", switched)
    assert message in refusal
    assert "train.jsonl, line 2" in refusal


def test_a_misspelt_variable_in_the_config_is_refused(project, switched):
    misspelt = "data.chat_template_kwargs={enable_thinkng: true}"
    assert "not enable_thinkng" in project.refusal("train", "toy.yaml", switched, misspelt)


def test_the_configs_variables_reach_the_sampler(project, switched):
    on = "data.chat_template_kwargs={enable_thinking: true, mood: calm}"
    shown = project.train(switched, on, "learner.max_steps=1", "data.eval=null")
    assert "does not read these chat_template_kwargs: mood" in shown
    assert project.sql("SELECT DISTINCT substr(completion, 1, 7) FROM trajectories") == [
        ("<think>",)
    ]
