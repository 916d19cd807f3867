"""The real hub client, against a mirror on loopback that serves files by name and nothing else."""

import hashlib
import json

import pytest
from huggingface_hub import constants
from starlette.requests import Request
from starlette.responses import Response

from rollbook.preflight.start_model import pinned
from rollbook_core.errors import ModelError
from rollbook_core.models.hub import adapter_folder, model_folder, refuse_quantised
from rollbook_core.models.settings import ModelSettings
from tests.support.mcp_servers import serve_app

MAIN, OLD = "a" * 40, "b" * 40
MODEL = ModelSettings(name="owner/model")
PLAIN = dict.fromkeys(["config.json", "tokenizer_config.json", "tokenizer.json"], "{}")
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
FULL = (
    PLAIN
    | dict.fromkeys([*SHARDS, "chat_template.jinja", "merges.txt"], "main")
    | dict.fromkeys(["preprocessor_config.json", "generation_config.json"], "{}")
    | {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))})}
)


class Mirror:
    def __init__(self):
        self.files = {MAIN: dict(FULL), OLD: PLAIN | {"model.safetensors": "old"}}
        self.refs = {"main": MAIN, "v1": OLD, MAIN: MAIN, OLD: OLD}
        self.explains_404, self.refused, self.asked = False, set(), []

    async def serve(self, scope, receive, send):
        if scope["type"] == "http":
            await self.answer(Request(scope).url.path)(scope, receive, send)

    def answer(self, path):
        self.asked.append(path)
        revision, _, name = path.removeprefix("/owner/model/resolve/").partition("/")
        if (commit := self.refs.get(revision)) is None:
            return Response(status_code=404)
        headers = {"X-Repo-Commit": commit}
        if name in self.refused:
            return Response(status_code=403)
        if (text := self.files[commit].get(name)) is None:
            why = headers | {"X-Error-Code": "EntryNotFound"}
            return Response(status_code=404, headers=why if self.explains_404 else {})
        return Response(text, headers=headers | {"ETag": hashlib.sha256(text.encode()).hexdigest()})


@pytest.fixture(scope="module")
def served():
    mirror = Mirror()

    async def app(scope, receive, send):
        await mirror.serve(scope, receive, send)

    with serve_app(app) as url:
        yield mirror, url


@pytest.fixture
def mirror(served, tmp_path, monkeypatch):
    mirror, url = served
    mirror.__init__()
    # What HF_ENDPOINT and HF_HUB_CACHE set, when the client is imported.
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return mirror


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


@pytest.mark.parametrize("explains_404", [False, True])
def test_a_model_comes_whole_from_a_mirror_with_no_file_tree_and_then_needs_none(
    mirror, explains_404
):
    mirror.explains_404 = explains_404
    model = pinned(MODEL)
    mirror.asked.clear()
    assert model.revision == MAIN
    assert contents(model_folder(model)) == contents(model_folder(MODEL)) == FULL
    assert mirror.asked == []


@pytest.mark.parametrize("revision", ["v1", OLD])
def test_a_revision_gets_its_own_files(mirror, revision):
    folder = model_folder(MODEL.model_copy(update={"revision": revision}))
    assert (folder.name, contents(folder)) == (OLD, mirror.files[OLD])


def test_a_models_own_code_comes_with_what_it_imports_and_reads(mirror):
    mirror.files[MAIN] |= {
        "config.json": json.dumps({"auto_map": {"AutoModel": "network.Network"}}),
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["words.Words", None]}}),
        "network.py": "from .layers import Block",
        "layers.py": "from . import kernels",
        "kernels.py": "pass",
        "words.py": "FILES = {'vocab_file': 'ranks.tiktoken'}",
        "ranks.tiktoken": "YQ== 0",
    }
    assert contents(model_folder(MODEL)) == mirror.files[MAIN]


def test_a_file_that_was_refused_is_not_taken_for_one_that_does_not_exist(mirror):
    mirror.refused = {"chat_template.jinja"}
    with pytest.raises(ModelError, match="403"):
        model_folder(MODEL)
    mirror.refused = set()
    assert contents(model_folder(MODEL)) == FULL


def test_a_missing_shard_or_model_is_named(mirror):
    del mirror.files[MAIN][SHARDS[1]]
    with pytest.raises(ModelError, match=f"it has no {SHARDS[1]}"):
        model_folder(MODEL)
    with pytest.raises(ModelError, match=r"owner/other is not a folder here.*404"):
        model_folder(ModelSettings(name="owner/other"))


def test_a_tokenizer_or_a_refusal_costs_no_weights(mirror):
    mirror.files[MAIN]["config.json"] = '{"quantization_config": {"quant_method": "mxfp4"}}'
    with pytest.raises(ModelError, match=r"quantised \(mxfp4\)"):
        refuse_quantised(MODEL)
    assert "tokenizer.json" in contents(model_folder(MODEL, weights=False))
    assert not any(path.endswith(".safetensors") for path in mirror.asked)
    assert contents(model_folder(MODEL)) == mirror.files[MAIN]


def test_an_adapter_comes_from_the_hub_once(mirror):
    mirror.files[MAIN] = {"adapter_config.json": "{}", "adapter_model.safetensors": "tensors"}
    assert contents(adapter_folder(MODEL.name)) == mirror.files[MAIN]
    mirror.asked.clear()
    assert contents(adapter_folder(MODEL.name)) == mirror.files[MAIN]
    assert not mirror.asked
