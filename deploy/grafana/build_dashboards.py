"""Write the dashboards in ./dashboards with Grafana's foundation SDK. Run it after a change."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from grafana_foundation_sdk.builders import dashboard, prometheus, stat, table, timeseries, trend
from grafana_foundation_sdk.builders.common import ReduceDataOptions, VizLegendOptions
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models.common import BigValueColorMode, BigValueTextMode
from grafana_foundation_sdk.models.dashboard import DataSourceRef, VariableRefresh

PROMETHEUS = DataSourceRef("prometheus", "rollbook-prometheus")
VIEWS = DataSourceRef("grafana-postgresql-datasource", "rollbook-sql")
CHOSEN = '{run=~"$run"}'
OF_RUN = "run = ${run:sqlstring}"
# The mean of the sets' means, each over the tasks that got a score at every step.
HELD_OUT = f"""
    WITH e AS (SELECT step, eval_set, max(eval_id) AS eval_id,
                      count(*) OVER (PARTITION BY eval_set) AS points FROM evals
               WHERE {OF_RUN} AND on_curve = 1 AND tasks > 0 GROUP BY step, eval_set),
    scored AS (SELECT e.step, e.eval_set, e.points, avg(j.reward) AS reward,
                      count(*) OVER (PARTITION BY j.task_id) AS scores
               FROM e JOIN trajectories j USING (eval_id) WHERE j.reward IS NOT NULL
               GROUP BY e.step, e.eval_set, e.points, j.task_id),
    by_set AS (SELECT step, avg(reward) AS reward FROM scored
               WHERE scores = points GROUP BY step, eval_set)
    SELECT step, avg(reward) AS reward FROM by_set GROUP BY step
    HAVING count(*) = (SELECT count(DISTINCT eval_set) FROM e) ORDER BY step"""


@dataclass
class Sql(Dataquery):
    """The SDK has no query type for Postgres."""

    text: str

    def build(self) -> Self:
        return self

    def to_json(self) -> dict[str, Any]:
        return {"refId": "A", "rawSql": self.text, "format": "table", "editorMode": "code"}


def rate(counter: str) -> str:
    return f"rate(rollbook_{counter}_total{CHOSEN}[$__rate_interval])"


def gauge(name: str) -> str:
    return f"rollbook_{name}{CHOSEN}"


def over_time(title: str, queries: dict[str, str], unit: str = "none") -> timeseries.Panel:
    """`queries` are by their legend, which follows the run's name."""
    panel = timeseries.Panel().title(title).datasource(PROMETHEUS).unit(unit).span(8).height(8)
    for letter, (legend, query) in zip("ABC", queries.items(), strict=False):
        target = prometheus.Dataquery().expr(query).ref_id(letter)
        panel.with_target(target.legend_format(f"{{{{run}}}} {legend}".strip()))
    return panel.legend(VizLegendOptions().show_legend(True))


def now(title: str, query: str, legend: str, mode: BigValueTextMode, unit: str) -> stat.Panel:
    target = prometheus.Dataquery().expr(query).ref_id("A").legend_format(legend).instant()
    panel = stat.Panel().title(title).datasource(PROMETHEUS).with_target(target).unit(unit)
    panel.reduce_options(ReduceDataOptions().calcs(["lastNotNull"])).text_mode(mode)
    return panel.color_mode(BigValueColorMode.NONE).span(8).height(4)


def by_step(title: str, columns: str, source: str = "steps", also: str = "") -> trend.Panel:
    query = f"SELECT step, {columns} FROM {source} WHERE {OF_RUN}{also} GROUP BY step ORDER BY step"
    return curve(title, query)


def curve(title: str, query: str) -> trend.Panel:
    panel = trend.Panel().title(title).datasource(VIEWS).with_target(Sql(" ".join(query.split())))
    return panel.x_field("step").span(8).height(8)


def metric(name: str) -> trend.Panel:
    title = name.replace("_", " ").capitalize()
    return by_step(title, f"avg(value) AS {name}", "metrics", f" AND name = '{name}'")


def rows(title: str, query: str) -> table.Panel:
    target = Sql(" ".join(query.split()))
    return table.Panel().title(title).datasource(VIEWS).with_target(target).span(12).height(9)


def board(uid: str, title: str, run: dashboard.QueryVariable, panels: list[Any]) -> str:
    built = dashboard.Dashboard(title).uid(uid).tags(["rollbook"]).time("now-3h", "now")
    built.with_variable(run.label("Run").refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
    for number, panel in enumerate(panels, 1):
        built.with_panel(panel.id(number))
    if run.build().multi:  # the views are read only when someone asks
        built.refresh("30s")
    return json.dumps(built.build(), cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


def service() -> str:
    run = dashboard.QueryVariable("run").datasource(PROMETHEUS).multi(True).include_all(True)
    named, both = BigValueTextMode.NAME, BigValueTextMode.VALUE_AND_NAME
    since = f"time() - {gauge('last_step_timestamp_seconds')}"
    panels = [
        now("Status", gauge("run_status"), "{{run}}: {{status}}", named, "none"),
        now("Step", gauge("step"), "{{run}}", both, "none"),
        now("Since the last step", since, "{{run}}", both, "s"),
        over_time("Reward", {"training": gauge("reward"), "{{eval_set}}": gauge("eval_reward")}),
        over_time(
            "Tokens a second",
            {"sampled": rate("sampled_tokens"), "trained": rate("trained_tokens")},
        ),
        over_time("Time a step", {"": gauge("step_seconds")}, "s"),
        over_time("Open groups", {"{{status}}": gauge("groups")}),
        over_time("Tasks waiting", {"": gauge("tasks_waiting")}),
        over_time("Rollouts a second", {"{{ending}}": f"{rate('trajectories')} > 0"}),
        over_time("Staleness, in steps", {"": gauge("staleness_steps")}),
        over_time(
            "Log-prob gap",
            {"gap": gauge("logprob_gap"), "limit": gauge("logprob_gap_limit")},
            "sci",
        ),
        over_time(
            "Workers",
            {"{{role}}": gauge("workers"), "{{role}} waiting": gauge("workers_waiting")},
        ),
        over_time(
            "Failed scores and judges",
            {"{{function}}": f"{rate('score_errors')} / {rate('scores')}"},
            "percentunit",
        ),
        over_time(
            "Tool calls a second", {"all": rate("tool_calls"), "{{failure}}": rate("tool_errors")}
        ),
        over_time("Restarts", {"{{role}}": gauge("restarts_total")}),
    ]
    run.query("label_values(rollbook_step, run)")
    return board("rollbook-service", "Rollbook: the service", run, panels)


def training() -> str:
    run = dashboard.QueryVariable("run").datasource(VIEWS)
    panels = [
        by_step("Reward", "avg(reward) AS reward"),
        curve("Held-out reward", HELD_OUT),
        by_step("Loss", "avg(loss) AS loss"),
        metric("completion_tokens"),
        metric("truncated_ratio"),
        by_step("Log-prob gap", "max(logprob_gap) AS gap").unit("sci"),
        rows(
            "What became of the rollouts",
            f"""SELECT split, status, reason, count(*) AS rollouts, avg(reward) AS reward
                FROM trajectories WHERE {OF_RUN} GROUP BY 1, 2, 3 ORDER BY 4 DESC""",
        ),
        rows(
            "Reward functions",
            f"""SELECT function, version, count(*) AS scores, avg(value) AS mean,
                       count(error) AS failed, max(error) AS example
                FROM scores WHERE {OF_RUN} AND counted = 1 GROUP BY 1, 2 ORDER BY 1, 2""",
        ),
        rows(
            "Tasks never solved",
            f"""SELECT t.prompt, count(*) AS tries
                FROM trajectories j JOIN tasks t USING (task_id)
                WHERE j.{OF_RUN} AND j.split = 'train' GROUP BY t.task_id, t.prompt
                HAVING max(j.reward) <= 0 ORDER BY 2 DESC LIMIT 100""",
        ),
        rows(
            "Tools",
            f"""SELECT tool, count(*) AS calls, count(failure) AS failed, avg(seconds) AS seconds
                FROM tool_calls WHERE {OF_RUN} GROUP BY 1 ORDER BY 2 DESC LIMIT 100""",
        ),
    ]
    run.query("SELECT run FROM runs ORDER BY created_at DESC")
    return board("rollbook-training", "Rollbook: a run", run, panels)


DASHBOARDS = {"service.json": service, "training.json": training}

if __name__ == "__main__":
    for name, build in DASHBOARDS.items():
        (Path(__file__).parent / "dashboards" / name).write_text(build())
