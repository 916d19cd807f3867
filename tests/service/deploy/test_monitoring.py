"""The alerts and dashboards of deploy/, against a real Prometheus."""

import json
import re
import runpy
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
import yaml
from pydantic import SecretStr

from rollbook.api.app import create_app
from rollbook.api.routes.metrics import METRICS
from rollbook_core.net.guard import Tokens
from rollbook_storage.db.read_role import grant_reading
from rollbook_storage.store import Store
from tests.support.servers import free_port, on_store
from tests.support.showcase import NAME, Showcase, needed, serving

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"


def test_every_metric_and_alert_is_documented_and_every_alert_reads_real_metrics():
    manual = (ROOT / "docs/reference/monitoring.md").read_text()
    rules = DEPLOY / "prometheus/alerts.yml"
    names = {
        f"rollbook_{name}_total" if kind == "counter" else f"rollbook_{name}"
        for name, (kind, *_) in METRICS.items()
    }
    alerts = re.findall(r"alert: (\w+)", rules.read_text())
    assert [name for name in (*names, *alerts) if f"`{name}`" not in manual] == []
    assert set(re.findall(r"rollbook_\w+", rules.read_text())) <= names


def test_each_alert_fires_when_it_should():
    cases = Path(__file__).with_name("alert_cases.yml")
    subprocess.run([needed("promtool"), "test", "rules", cases], check=True)
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "prometheus/alerts.yml").read_text())
    assert [name for name in alerts if name not in cases.read_text()] == []


def test_the_dashboards_are_what_grafanas_sdk_builds():
    built = runpy.run_path(DEPLOY / "grafana/build_dashboards.py")["DASHBOARDS"]
    stored = {file.name: file.read_text() for file in (DEPLOY / "grafana/dashboards").iterdir()}
    assert stored == {name: build() for name, build in built.items()}
    provided = yaml.safe_load(
        (DEPLOY / "grafana/provisioning/datasources/rollbook.yaml").read_text()
    )
    for text in stored.values():
        used = {tuple(sorted(panel["datasource"].items())) for panel in json.loads(text)["panels"]}
        assert used <= {(("type", d["type"]), ("uid", d["uid"])) for d in provided["datasources"]}


@contextmanager
def prometheus(folder, target, token):
    """Start one on the stack's own config, and yield a function that asks it a query."""
    (folder / "token").write_text(token)
    config = (DEPLOY / "prometheus/prometheus.yml").read_text().replace("15s", "1s")
    config = config.replace("api:8000", target).replace("/run/secrets/read_token", "token")
    file = folder / "prometheus.yml"
    file.write_text(config.replace("alerts.yml", str(DEPLOY / "prometheus/alerts.yml")))
    subprocess.run([needed("promtool"), "check", "config", file], check=True)
    address = f"127.0.0.1:{free_port()}"
    command = [needed("prometheus"), f"--web.listen-address={address}", f"--config.file={file}"]

    def ask(expression, *, wait=0):
        deadline, found = time.monotonic() + wait, []
        while True:
            with suppress(httpx.TransportError):
                url = f"http://{address}/api/v1/query"
                answer = httpx.get(url, params={"query": expression}, trust_env=False)
                assert answer.status_code in (200, 503), answer.text
                found = answer.json()["data"]["result"] if answer.is_success else []
            values = [each["value"][1] for each in found if each["value"][1] != "NaN"]
            if values or time.monotonic() > deadline:
                return values
            time.sleep(0.2)

    with subprocess.Popen([*command, f"--storage.tsdb.path={folder}/data"]) as server:
        try:
            yield ask
        finally:
            server.terminate()


def queries(dashboard, key):
    panels = json.loads((DEPLOY / "grafana/dashboards" / dashboard).read_text())["panels"]
    return [target[key] for panel in panels for target in panel["targets"]]


@pytest.mark.cluster
def test_prometheus_scrapes_a_run_and_every_panel_has_data(
    project, new_server_store, tiny_model, tmp_path
):
    settings, tokens = new_server_store(), Tokens(SecretStr("to-write"), SecretStr("to-read"))
    needed("prometheus")
    project.train("learner.max_steps=2", "data.max_eval_tasks=4", *on_store(settings))
    with Store(settings, tmp_path) as store, ExitStack() as stack:
        shown = Showcase(stack, store, tiny_model)  # for tool calls, and for counters that rise
        address = stack.enter_context(serving(create_app(store, tokens=tokens)))
        ask = stack.enter_context(prometheus(tmp_path, address, "to-read"))
        assert ask('rollbook_step{run="toy"}', wait=90) == ["2"]
        shown.advance()
        shown.commit()
        assert ask("increase(rollbook_trained_tokens_total[5m]) > 0", wait=60)
        for expression in queries("service.json", "expr"):
            expression = expression.replace("$__rate_interval", "5m")
            run = "toy" if "rate(" not in expression else ".*"
            assert ask(expression.replace("$run", run)), expression

        page = httpx.get(f"http://{address}/metrics", headers={"Authorization": "Bearer to-read"})
        subprocess.run([needed("promtool"), "check", "metrics"], input=page.content, check=True)

        grant_reading(store.database, "grafana", "its-password")
        url = store.database.url.set(drivername="postgresql+psycopg")
        engine = sa.create_engine(url.set(username="grafana", password="its-password"))
        stack.callback(engine.dispose)
        with engine.connect() as db:
            for sql in queries("training.json", "rawSql"):
                run = NAME if "tool_calls" in sql or "HAVING" in sql else "toy"
                rows = db.exec_driver_sql(sql.replace("${run:sqlstring}", f"'{run}'")).all()
                assert any(row[1] is not None for row in rows), sql
