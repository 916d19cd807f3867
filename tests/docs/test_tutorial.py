"""The tutorial's files and commands, taken from the page and run in its order.

Only the model is swapped, for a tiny random one. The viewer takes a free port.
"""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from markdown_it import MarkdownIt

from rollbook.cli import main
from tests.support import local_workers

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def code_blocks():
    """Yield each block's language and text, with the prose that comes before it."""
    prose = ""
    for token in MarkdownIt().parse(PAGE):
        if token.type == "inline":
            prose = token.content
        elif token.type in ("fence", "code_block"):
            yield token.info, token.content, prose
            prose = ""


def commands_in(block):
    """Return each command of a console block, with the output that the page shows for it."""
    before, *parts = re.split(r"^\$ (.*)\n", block, flags=re.MULTILINE)
    assert not before, f"this block does not begin with a command: {block}"
    return zip(parts[::2], parts[1::2], strict=True)


def run(command, capsys):
    """Return all that the command printed."""
    capsys.readouterr()
    match shlex.split(command):
        case ["rollbook", "serve", *arguments]:
            return visit_viewer(arguments)
        case ["rollbook", *arguments]:
            status = main(arguments)
        case ["python", script]:
            runpy.run_path(script, run_name="__main__")
            status = 0
        case _:
            raise AssertionError(f"this test cannot run `{command}`")
    output = "".join(capsys.readouterr())
    assert status == 0, f"{command}\n{output}"
    return output


def visit_viewer(arguments):
    command = [sys.executable, "-m", "rollbook", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            greeting = server.stderr.readline()
            assert greeting.startswith("Serving at"), greeting
            address, client = greeting.split()[-1], build_opener(ProxyHandler({}))
            with client.open(address) as page:
                assert page.headers.get_content_type() == "text/html"
            with client.open(f"{address}/v1/runs/capitals/steps") as steps:
                assert json.load(steps)["items"]
        finally:
            server.kill()
    return greeting


def check_output(command, shown, printed):
    """Compare the page's output with the real one, as far as it does not depend on the model."""
    match shlex.split(command)[1]:
        case "tasks" | "score":
            assert printed == shown
        case "sql":
            header, _rule, *rows = printed.splitlines()
            assert header.split() == shown.splitlines()[0].split()
            assert rows
        case _:
            stable = r"^(?:\d+ \S+ tasks from|Resuming|  changed:|  It has other|Wrote).*"
            for line in re.findall(stable, shown, flags=re.MULTILINE):
                assert line in printed


def test_the_tutorial_runs_as_written(tmp_path, tiny_model, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLBOOK_DATABASE_URL", raising=False)
    local_workers.install(monkeypatch)
    ran = []
    for language, block, prose in code_blocks():
        if language == "console":
            for command, shown in commands_in(block):
                check_output(command, shown, run(command, capsys))
                ran.append(command)
        else:
            named = re.search(r"as\s`([\w.]+)`:$", prose)
            assert named, f"this block is neither commands nor a file to save:\n{block}"
            Path(named[1]).write_text(block.replace(MODEL, str(tiny_model)))

    assert ran == re.findall(r"^\s*\$ (.*)", PAGE, flags=re.MULTILINE)
    assert Path("capitals-model/model.safetensors").exists()
