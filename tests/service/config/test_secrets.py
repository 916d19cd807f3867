"""No key, and no text from the environment, is stored or printed."""

import json
import pickle
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook.cli import main
from rollbook.config import load_config
from rollbook.config.variables import stored_system_prompt
from rollbook_core.errors import ConfigError, RunError
from rollbook_core.redaction import forget_secrets, hidden_in_output, hide, without_keys
from rollbook_sampler.tools.browse import read_browse_agent
from rollbook_storage.db.schema import restarts
from rollbook_storage.runs.recovery import WorkerRegistry

CANARY = "canary-7c1e/90+ab"
OWN = "rewards=[{name: 'mine.py:score', options: %s}]"
JUDGE = "rewards=[{name: llm, judge: {base_url: 'http://127.0.0.1:1/v1', model: m, %s}}]"
PLACES = [
    OWN % "{note: '${V}'}",
    OWN % "{deep: [{er: 'a ${V} b'}]}",
    OWN % "{url: 'https://h/x?q=${V}'}",
    JUDGE % "extra_body: {user: '${V}'}",
    JUDGE % "api_key: '${V}'",
    "rewards={name: llm, judge: {base_url: 'http://127.0.0.1:1/${V}', model: '${V}'}}",
    "rewards={name: reward_model, model: '${V}'}",
    "data.system_prompt=You are ${V}.",
    "data.chat_template_kwargs={persona: '${V}'}",
    "data.eval=${V}.jsonl",
    "warm_start.train=${V}.jsonl",
    "sampler.mcp_manager_url=http://127.0.0.1:1/${V}/mcp",
    "store.database_url=postgresql://${V}@host/db",
]


@pytest.fixture
def load(monkeypatch):
    def with_variables(*overrides, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return load_config("quickstart", overrides)

    return with_variables


@pytest.mark.parametrize("place", PLACES)
def test_a_variable_is_neither_recorded_nor_quoted_wherever_it_is_put(load, place):
    config = load(place, V=CANARY)
    record = config.for_the_record()
    assert "canary" not in json.dumps(record)
    assert config.as_recorded(record) == record

    forget_secrets()  # as in a worker's process
    pickle.loads(pickle.dumps(config)).hide_secrets()
    assert "canary" not in str(RunError(f"401 for {CANARY}, or canary-7c1e%2F90%2Bab"))


@pytest.mark.parametrize(
    "options",
    [
        "{api_key: KEY}",
        "{apiKey: KEY}",
        "{openai_key: KEY}",
        "{password: KEY}",
        "{headers: {Authorization: Token KEY}}",
        "{headers: {X-Auth-Token: KEY}}",
        "{credentials: {first: KEY}}",
        "{api_keys: [KEY]}",
        "{header: Bearer KEY}",
        "{args: [--token, KEY]}",
        "{db: 'postgresql://me:KEY@host/db'}",
        "{db: 'host=h password=KEY'}",
        "{url: 'https://host/?a=1&key=KEY'}",
        "{which: '${MY_TOKEN}'}",
        "{url: 'https://host/${MY_TOKEN}/${PLAIN}'}",
        "{api_key: '${SAME}'}",
    ],
)
def test_a_key_is_masked_and_rotating_it_changes_nothing(load, options):
    def seen(key):
        forget_secrets()
        config = load(OWN % options.replace("KEY", key), **variables(key))
        assert key not in hide(f"refused: {config.rewards[0].options}")
        return config.for_the_record(), without_keys(config.rewards[0].options)

    def variables(key):
        return {"MY_TOKEN": key, "SAME": key, "PLAIN": "v1"}

    assert seen("sk-1f9c77") == seen("sk-20ab31")
    assert "sk-" not in json.dumps(seen("sk-1f9c77"))


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("learner.learning_rate=${V}", ("1e-5", "2e-5")),
        (OWN % "{threshold: '${V}'}", ("0.5", "0.6")),
        (OWN % "{answer_key: '${V}'}", ("solution", "final_answer")),
        (OWN % "{eos_token: '${V}'}", ("<|im_end|>", "</s>")),
        ("data.system_prompt=${V}", ("Be brief.", "Be long.")),
    ],
)
def test_any_other_value_from_the_environment_is_noticed_when_it_changes(load, override, values):
    first, again, other = (load(override, V=values[i]).for_the_record() for i in (0, 0, 1))
    assert first == again != other


def test_what_other_commands_need_keeps_its_value(load, tmp_path):
    overrides = ["model.name=${M}", "run.dir=${D}", "learner.max_steps=${N}", "rewards=${R}"]
    overrides.append("store.blob_url=minio://${U}:${P}@host/bucket")
    variables = {"M": "a/model", "D": str(tmp_path), "N": "7", "R": "math", "U": "me", "P": "pw"}
    record = load(*overrides, **variables).for_the_record()
    assert (record["model"]["name"], record["run"]["dir"]) == ("a/model", str(tmp_path))
    assert (record["learner"]["max_steps"], record["rewards"][0]["name"]) == (7, "math")
    assert record["store"]["blob_url"] == "minio://***@host/bucket"


def test_a_system_prompt_is_read_back_from_the_same_variables_or_not_at_all(load, monkeypatch):
    record = load("data.system_prompt=Be ${V}, not $${V}.", V="brief").for_the_record()
    assert stored_system_prompt(record) == "Be brief, not ${V}."
    monkeypatch.setenv("V", "long")
    with pytest.raises(ConfigError, match="V has another value"):
        stored_system_prompt(record)
    monkeypatch.delenv("V")
    with pytest.raises(ConfigError, match="V, which is not set"):
        stored_system_prompt(record)


def test_a_config_stored_with_its_values_compares_as_if_it_had_been_masked(load):
    overrides = [OWN % "{a: '${MY_KEY}', b: '${V}', token: abc}", "data.system_prompt=${V}"]
    config = load(*overrides, MY_KEY="new-key-22", V=CANARY)
    stored = config.for_the_record()
    stored["rewards"][0]["options"] = {"a": "old-key-11", "b": CANARY, "token": "xyz"}
    stored["data"]["system_prompt"] = CANARY
    assert config.as_recorded(stored) == config.for_the_record()
    prompt = config.for_the_record()["data"]["system_prompt"]
    identity = config.identity_as_recorded({"data.system_prompt": CANARY})
    assert identity == {"data.system_prompt": prompt}


@pytest.mark.parametrize("override", ["learner.max_steps=${V}", "sampler.environment=${V}"])
def test_a_refused_value_is_not_quoted(load, override):
    with pytest.raises(ConfigError, match=r"\$\{V\}") as caught:
        load(override, V=CANARY * 9)
    assert "canary" not in str(caught.value)


@pytest.mark.parametrize("value", ["1", "main", "0.00001", "arithmetic", "/usr/lib"])
def test_a_word_a_number_or_a_path_mangles_no_text(load, value):
    load(OWN % "{a: '${V}'}", "store.database_url=postgresql://me:rollbook@h/db", V=value)
    assert hide(text := f"rollbook: step 1 of {value} remains") == text


def test_stored_errors_and_printed_text_are_masked(load, store, capsys):
    load(OWN % "{api_key: '${V}'}", V=CANARY)
    run = store.ensure_run("run")
    WorkerRegistry(run).record_restart("rewarder", f"401 for {CANARY}")
    with run.read() as db:
        assert db.scalar(restarts.select().with_only_columns(restarts.c.reason)) == "401 for ***"
    with hidden_in_output():
        print(CANARY)
        print(CANARY, file=sys.stderr)
    assert tuple(capsys.readouterr()) == ("***\n", "***\n")


@given(
    st.recursive(
        st.text() | st.integers(),
        lambda inner: (
            st.lists(inner)
            | st.dictionaries(
                st.sampled_from(["token", "key", "url", "credentials", "size"]), inner
            )
        ),
        max_leaves=8,
    )
)
def test_masking_twice_is_masking_once(settings):
    assert without_keys(without_keys(settings)) == without_keys(settings)


def test_an_agent_files_keys_and_variables_are_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("V", CANARY)
    (file := tmp_path / "agents.yaml").write_text(
        "browse_agent: {base_url: 'http://127.0.0.1:1', model: m, api_key: sk-1f9c77, "
        "extra_body: {user: '${V}'}}"
    )
    read_browse_agent(file)
    assert hide(f"sk-1f9c77 {CANARY}") == "*** ${V}"


def test_a_reward_that_prints_and_raises_its_key_shows_none(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("V", CANARY)
    (tmp_path / "mine.py").write_text(
        "def score(completion, note):\n    print('sent', note)\n    raise OSError(note * 999)"
    )
    (tmp_path / "run.yaml").write_text(
        "rewards: [{name: 'mine.py:score', options: {note: '${V}'}}]"
    )
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    main(["score", "rows.jsonl", "--config", "run.yaml"])
    shown = "".join(capfd.readouterr())
    assert "sent ${V}" in shown
    assert "OSError" in shown
    assert "canar" not in shown
