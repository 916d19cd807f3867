import json

import pytest

from rollbook_core.errors import ConfigError
from rollbook_core.redaction import hide
from rollbook_sampler.tools.mcp.server_file import read_server_file
from tests.sampler.tools.support import SECRET

ENTRY = '{"command": "python",\n"args": ["é.py", 3.10]}'
PLAIN = '{"mcpServers": {"a": ' + ENTRY + "}}"


@pytest.fixture
def read(tmp_path):
    def read(content):
        text = json.dumps({"mcpServers": content}) if isinstance(content, dict) else content
        (tmp_path / "servers.json").write_bytes(text.encode() if isinstance(text, str) else text)
        entries = read_server_file(str(tmp_path / "servers.json"))
        return [entry.server() for entry in entries.values()]

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        PLAIN.replace("\n", "\r\n"),
        "// ours\n" + PLAIN.replace("]}", ",], /* more */ },"),
        '{"inputs": [], "servers": {"a": ' + ENTRY.replace("{", '{"type": "stdio",') + "}}",
        '{"mcp": {"servers": {"a": ' + ENTRY + "}}}",
        PLAIN.replace("]}", '], "env": {}, "autoApprove": ["x"], "disabled": false, "cwd": null}'),
        PLAIN.replace("]}", ']}, "b": {"disabled": true, "command": "${NEVER_SET_ANYWHERE}"}'),
    ],
)
def test_files_read_as_editors_and_other_clients_write_them(read, content, tmp_path):
    (server,) = read(content)
    assert (server.name, server.command, server.args) == ("a", "python", ["é.py", "3.10"])
    assert server.cwd == tmp_path


def test_variables_are_expanded_and_secrets_noted(read, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    monkeypatch.setenv("ZONE", "Europe/Rome")
    args = ["${env:MY_TOKEN}", "${NEVER_SET_ANYWHERE:-7}", "${workspaceFolder}", "$ZONE", "${1}"]
    env = {"TZ": "${ZONE}", "DEBUG": True, "DB": "postgresql://me:pass%21word@localhost/db"}
    local, web = read(
        {
            "local": {"command": "x", "args": [*args, "--api-key", "from-a-flag"], "env": env},
            "web": {
                "type": "streamable-http",
                "url": "http://localhost:1/${MY_TOKEN}/mcp",
                "headers": {"X-Api-Key": "from-a-header", "X-Team": "research"},
            },
        }
    )
    assert local.args[:5] == [SECRET, "7", str(tmp_path), "$ZONE", "${1}"]
    assert (local.env["TZ"], local.env["DEBUG"]) == ("Europe/Rome", "true")
    secrets = [SECRET, "from-a-flag", "pass%21word", "pass!word", "from-a-header"]
    assert {hide(secret) for secret in secrets} == {"***"}
    assert hide("research in Europe/Rome") == "research in ${ZONE}"
    assert str(web) == "MCP server web at http://localhost:1"


URL = "http://localhost/mcp"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" ", "is empty"),
        (" " * 2**20 + "{}", "larger than 1 MiB"),
        ("[" * 100_000, "nested too deeply"),
        ("// deep\n" + "[" * 5_000, "nested too deeply"),
        (f'{{"mcpServers":\n{{"a": {SECRET}}}}}', "not valid JSON at line 2"),
        (PLAIN.encode("cp1252"), "line 2 is not UTF-8"),
        (ENTRY, "has no `mcpServers` object"),
        ('{"mcpServers": {}, "servers": {}}', "has both"),
        ('{"mcpServers": []}', "mcpServers must be an object"),
        ('{"mcpServers": {"a": {}, "a": {}}}', "the key 'a' twice"),
        ('{"mcpServers": {"a": {}, "a": {},}}', "the key 'a' twice"),
        ({"a": {"url": URL, "disabled": True}}, "no server that is enabled"),
        ({"a": {"url": URL, "disabled": "maybe"}}, "a.disabled must be true or false"),
        ({"a": SECRET}, "mcpServers.a must be an object"),
        ({"a": {"command": "x", "url": URL}}, "a needs either"),
        ({"a": {"command": "x", "arg": [SECRET]}}, "a.arg is not a known key. Did you mean args?"),
        ({"a": {"command": "x", "args": SECRET}}, "a.args must be a list"),
        ({"a": {"command": "x", "args": [[SECRET]]}}, "a.args[0] must be text"),
        ({"a": {"command": "x", "args": [f"{SECRET}\0"]}}, "a.args[0] holds a NUL"),
        ({"a": {"command": "x", "cwd": "missing"}}, "a.cwd is not a folder"),
        ({"a": {"command": "x", "env": [f"A={SECRET}"]}}, "a.env must be an object"),
        ({"a": {"command": "x", "env": {f"A={SECRET}": ""}}}, "a.env has a name that is not"),
        ({"a": {"command": "x", "env": {"A": "${UNSET_X}"}}}, "a.env.A uses ${UNSET_X}, which is"),
        ({"a": {"command": "${input:api-key}"}}, "only an editor"),
        ({"a": {"command": "x", "type": "http"}}, "a.type is http, which needs a url"),
        ({"a": {"command": "x", "headers": {"A": SECRET}}}, "a.headers has no effect"),
        ({"a": {"url": URL, "type": "websocket"}}, "a.type must be stdio, http or sse"),
        ({"a": {"url": f"localhost/{SECRET}"}}, "a.url must be a URL"),
        ({"a": {"url": URL, "headers": {"A": f"{SECRET}\nb"}}}, "a.headers.A must be one line"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_key_but_not_its_values(read, content, message):
    with pytest.raises(ConfigError, match=r"^sampler\.mcp_servers: .*servers\.json") as raised:
        read(content)
    assert message in str(raised.value)
    assert SECRET not in str(raised.value)


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"missing\.json: No such file"):
        read_server_file("missing.json")
