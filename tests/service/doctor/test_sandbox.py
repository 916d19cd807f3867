from rollbook.config import load_config
from rollbook.doctor import Note
from rollbook.doctor.environment import EnvironmentCheck
from tests.support.sandboxes import needs_bubblewrap


def sandbox_note(*arguments):
    notes = EnvironmentCheck(load_config(arguments[0], list(arguments[1:]))).notes()
    return next(note for note in notes if note.topic not in ("adapter", "packages"))


@needs_bubblewrap
def test_doctor_tries_the_sandbox_of_a_reward_or_a_tool(monkeypatch, tmp_path):
    assert sandbox_note("code") == Note(
        "ok", "sandbox", "bubblewrap isolates code on this machine."
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    note = sandbox_note("quickstart", "sampler.tools=[python]")
    assert (note.level, note.topic) == ("problem", "sandbox")
    assert "apt-get install bubblewrap" in note.text
