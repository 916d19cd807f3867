import json

import pytest
from fastapi import Body, FastAPI
from fastapi.testclient import TestClient

from rollbook_core.net.guard import Guard, Tokens

LIMIT = 200_000
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def client():
    app = FastAPI()
    app.add_middleware(Guard, Tokens(), LIMIT, lambda _: False)

    @app.post("/")
    def echo(value=Body()):  # noqa: B008 - FastAPI's way to name the body
        return value

    return TestClient(app, base_url="http://127.0.0.1", headers=JSON)


@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_body_may_reach_the_limit_but_not_pass_it(client, in_chunks):
    def post(size):
        body = b"[1]".ljust(size)
        return client.post("/", content=iter([body[:9], body[9:]]) if in_chunks else body)

    assert post(LIMIT).json() == [1]
    refused = post(LIMIT + 1)
    assert refused.status_code == 413
    assert refused.json()["error"]["message"] == f"The body is over {LIMIT} bytes."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_depth_is_limited_in_every_encoding_that_routes_read(client, encoding):
    def post(depth):
        return client.post("/", content=("[" * depth + '"[["' + "]" * depth).encode(encoding))

    assert json.dumps(post(64).json()).count("]") == 64
    for depth in (65, 40_000):
        assert post(depth).json()["detail"] == "The body is nested more than 64 deep."
