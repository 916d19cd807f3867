import re
import subprocess
import sys
from pathlib import Path

import pytest

from rollbook.config import load_config
from rollbook.config.reading import bundled_configs
from rollbook_core.errors import ConfigError

ROOT = Path(__file__).parents[3]
PLAIN = """\
model:
  name: some/model
data:
  train: tasks.jsonl
  system_prompt: Réponds.
rewards:
  - last_number
learner:
  learning_rate: 1e-5
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(content=PLAIN, *overrides):
        (tmp_path / "mine.yaml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return load_config(tmp_path / "mine.yaml", overrides)

    return write_and_load


@pytest.mark.parametrize("name", bundled_configs())
def test_every_bundled_config_loads_by_name_as_a_run_of_its_own(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config(name).run.folder == tmp_path / "runs" / name


@pytest.mark.parametrize(
    "loss", ["CE-GRPO", "GSPO", "MINIRL", "CISPO", "CrossEntropy", "XPO", "DPO"]
)
def test_one_line_switches_the_objective(loss):
    assert load_config("quickstart", [f"objective.loss={loss.lower()}"]).objective.loss == loss


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n"),
        f"---\n# notes\n\n{PLAIN}sampler:\n  # replicas: 2\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, content):
    assert load(content) == load()
    assert load().learner.learning_rate == 1e-5


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("  max_step: 3\n", "line 10: learner.max_step is not an option. Did you mean max_steps?"),
        (
            "  temperature: 1\n",
            "line 10: learner.temperature is not an option. Use sampler.temperature.",
        ),
        (
            "objective:\n  loss_calculater: GSPO\n",
            "line 11: objective.loss_calculater is not an option. Use objective.loss.",
        ),
        ("samplr:\n  replicas: 1\n", "Did you mean sampler?"),
        ("  max_steps: many\n", "line 10: learner.max_steps: Input should be a valid integer"),
        ("  learning_rate: 1\n", "line 10: learner.learning_rate is given twice"),
        ("\tmax_steps: 3\n", "line 10: not valid YAML"),
        (
            "objective:\n  loss: CISPO\n  beta1: 0.5\n",
            "line 12: objective.beta1 has no effect unless",
        ),
        (
            "sampler:\n  eval_temperature: 0\n",
            "line 11: sampler.eval_temperature has no effect unless",
        ),
        (
            "store:\n  database_url: ${NO_SUCH_VARIABLE}\n",
            "line 11: store.database_url needs the environment",
        ),
        ("run:\n  name: ../up\n", "line 11: run.name may hold"),
        ("extends: mine.yaml\n", "goes in a circle"),
        ("x: " + "[" * 5000, "at most 16 levels"),
        ("x: &x [*x]\n", "at most 16 levels"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)),
            "at most 10000 values",
        ),
        ("#" * 300_000, "at most 256 KiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_the_file_is_named_with_its_line(load, addition, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        load(PLAIN + addition)
    assert "mine.yaml" in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.skip_flat_after=2 data.epochs=2", "skip_flat_after has no effect unless epochs"),
        (
            "data.skip_flat_after=2 data.train=null data.wait_for_tasks=true",
            "skip_flat_after has no effect unless train is set",
        ),
        ("model.lora_r=8", "model.lora_r has no effect unless use_peft is true"),
        ("sampler.tool_connections=shared", "tool_connections has no effect"),
        ("sampler.num_generations=1", "at least 2"),
        ("sampler.engine=transformers sampler.inf_mem_ratio=0.9", "inf_mem_ratio has no effect"),
        ("sampler.temperature=0", "greater than or equal to 0.01"),
        ("learner.learning_rate=nan", "finite"),
        ("rewards=[]", "rewards is empty"),
        ("rewards.3.weight=1", "no such entry"),
        ("max_steps", "key=value"),
        ("objective.loss=cisp", "Did you mean CISPO"),
        ("objective.skip_length_normalization=true", "Set token_level_loss to false"),
        (
            "objective.strict_in_bound=true objective.out_of_date_decay=1",
            "strict_in_bound is false",
        ),
        (
            "objective.loss=CISPO objective.strict_in_bound=true",
            "strict_in_bound has no effect unless loss is one of GRPO, CE-GRPO, GSPO, MINIRL.",
        ),
        ("objective.beta=0.04", "a KL weight is kl_coef"),
        ("objective.beta=0.1", "a KL weight is kl_coef"),
        ("objective.loss=DPO objective.alpha=0.1", "alpha = 0 case"),
        ("objective.loss=XPO objective.kl_coef=0.1", "kl_coef has no effect"),
        ("objective.loss=XPO sampler.num_generations=4", "not pairs"),
        ("objective.loss=XPO rewards=pairwise objective.missing_eos_penalty=1", "not a judge"),
        ("objective.loss=CrossEntropy objective.epsilon=0.1", "epsilon has no effect"),
        ("objective.proximal=recompute objective.beta1=0.5", "a ratio can leave 1"),
        ("objective.max_trained_count=4", "max_staleness must be at least 3"),
        ("objective.epsilon=[0.1]", "a number or a schedule"),
        (
            "objective.kl_coef.schedule=linear objective.kl_coef.max=0 objective.kl_coef.min=1",
            "falls",
        ),
        ("sampler.enable_sampling=false", "no rewards to compare"),
        ("data.train=run:other", "set sampler.enable_sampling to false"),
        ("data.where=reward>0", "data.train is run:NAME"),
    ],
)
def test_contradictory_and_idle_options_are_refused_with_the_reason(load, overrides, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(PLAIN, *overrides.split())


def test_overrides_keep_text_as_text(load):
    config = load(
        PLAIN,
        "data.system_prompt=Answer: yes # or no, a=b",
        "run.name=007",
        "rewards.0.weight=2",
        "sampler.stop_tokens=[5, END]",
        "learner.max_grad_norm=null",
    )
    assert (config.data.system_prompt, config.run.name) == ("Answer: yes # or no, a=b", "007")
    assert (config.rewards[0].name, config.rewards[0].weight) == ("last_number", 2)
    assert (config.sampler.stop_tokens, config.learner.max_grad_norm) == ([5, "END"], None)


def test_secrets_come_from_the_environment_and_are_not_recorded(load, monkeypatch):
    monkeypatch.setenv("PASSWORD", "hunter2")
    config = load(
        PLAIN,
        "store.database_url=postgresql://me:${PASSWORD}@localhost/db",
        "data.system_prompt=$${A}",
    )
    assert (config.store.database_url, config.data.system_prompt) == (
        "postgresql://me:hunter2@localhost/db",
        "${A}",
    )
    assert "hunter2" not in f"{config.for_the_record()} {config!r}"


def test_the_option_tables_in_the_manual_are_current():
    check = subprocess.run([sys.executable, ROOT / "scripts" / "config_reference.py", "--check"])
    assert check.returncode == 0, "run `make docs`"


@pytest.mark.parametrize(
    "key",
    [
        *(f"{section}chat_template_kwargs" for section in ("", "sampler.", "model.")),
        *("data.apply_chat_template_kwargs", "sampler.enable_thinking"),
    ],
)
def test_other_trainers_places_for_template_variables_point_to_ours(load, key):
    with pytest.raises(ConfigError, match=r"Use data\.chat_template_kwargs"):
        load(PLAIN, f"{key}=true")
