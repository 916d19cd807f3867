"""The audit's checks of rows. Each is a claim, and a query for the cases that break it.

To stay linear, a query picks the run's rows from one table, and reaches all others by their keys.
Two sets that are both picked by run are never joined: neither has an index, and a planner that
takes the run for small compares every row of one with every row of the other.
"""

from rollbook_storage.db.schema import SET_ASIDE

# Every query begins with this: the run's groups (g), its versions (v), its surviving steps (s) and
# the uses (u) in which those trained on a group. Uses are derived from the steps, never from the
# counters that the checks are about. A branch's copied uses count whatever it leaves out itself.
HISTORY = """
    WITH g AS (SELECT * FROM rb_groups WHERE run_id = :run),
    v AS (SELECT * FROM rb_versions WHERE run_id = :run),
    s AS (SELECT * FROM rb_steps s WHERE run_id = :run AND NOT (
              SELECT abandoned FROM rb_versions WHERE run_id = :run AND version = s.version)),
    u AS (SELECT u.group_id, s.step, s.id AS step_id, x.given, x.task_id, x.epoch
          FROM s JOIN rb_uses u ON u.step_id = s.id JOIN rb_groups x ON x.id = u.group_id
          WHERE s.skip_reason IS NULL AND (EXISTS (
              SELECT 1 FROM rb_trajectories j WHERE j.group_id = u.group_id AND j.left_out IS NULL)
              OR s.step <= (SELECT coalesce(parent_step, 0) FROM rb_runs WHERE id = :run))
            AND (x.trained_count <> 0 OR coalesce(x.reason, '') <> 'no_score'))
"""


def _limit(name: str, step: str) -> str:
    """Return SQL for the limit that a step recorded, or else the parameter of that name."""
    stored = f"SELECT value FROM rb_metrics WHERE step_id = {step} AND name = 'limit/{name}'"
    return f"coalesce(({stored}), :{name})"


CHECKS = {
    "history": (
        "The surviving steps are 1, 2, 3 and so on, each with a version of its own",
        """SELECT 'step ' || step FROM (
               SELECT step, row_number() OVER (ORDER BY version) AS place FROM s) AS steps
           WHERE step <> place
           UNION ALL
           SELECT 'version ' || version FROM v WHERE version > 0 AND step <> coalesce(
               (SELECT step FROM rb_steps WHERE run_id = :run AND version = v.version), -1)""",
    ),
    "committed": (
        "A group counts as trained exactly as often as surviving steps trained on it",
        """SELECT 'group ' || id FROM (
               SELECT id, trained_count AS counted, 0 AS used, status FROM g
               UNION ALL SELECT group_id, 0, 1, NULL FROM u) AS x
           GROUP BY id
           HAVING sum(counted) <> sum(used) OR (max(status) = 'trained' AND sum(counted) = 0)""",
    ),
    "uses": (
        "No group is trained on more than allowed, and no task twice in an epoch",
        f"""SELECT 'group ' || group_id FROM (
                SELECT u.*, row_number() OVER (PARTITION BY group_id ORDER BY step) AS nth
                FROM u WHERE NOT given) AS x
            WHERE nth > {_limit("max_trained_count", "x.step_id")}
            UNION ALL
            SELECT 'task ' || task_id FROM u
            GROUP BY task_id, epoch HAVING count(DISTINCT group_id) > 1""",
    ),
    "staleness": (
        "No trained token is older than allowed, or comes from an abandoned version",
        f"""SELECT 'trajectory ' || j.id || ' in step ' || u.step
            FROM u JOIN rb_trajectories j ON j.group_id = u.group_id
            WHERE j.left_out IS NULL AND j.policy_version IS NOT NULL AND coalesce((
                SELECT abandoned OR step >= u.step
                    OR coalesce(u.step - 1 - step > {_limit("max_staleness", "u.step_id")}, FALSE)
                FROM rb_versions WHERE run_id = :run AND version = j.policy_version), TRUE)""",
    ),
    "nothing_lost": (
        "Every task that was drawn has a group, and work that was rolled back was queued again",
        f"""SELECT 'task ' || t.id FROM rb_tasks t WHERE t.run_id = :run AND t.epoch > 0
             AND t.epoch % {SET_ASIDE} - coalesce(t.first_epoch, 0)
                 > (SELECT count(DISTINCT epoch) FROM rb_groups WHERE task_id = t.id)
           UNION ALL
           SELECT 'group ' || id FROM (
               SELECT id, reason, eval_id, max(id) OVER (PARTITION BY task_id, epoch) AS latest
               FROM g) AS x
           WHERE reason IN ('rolled_back', 'stale') AND eval_id IS NULL AND id = latest
           UNION ALL
           SELECT 'group ' || id FROM g
           WHERE status NOT IN ('queued', 'sampling', 'dropped', 'failed')
             AND NOT EXISTS (SELECT 1 FROM rb_trajectories WHERE group_id = g.id)""",
    ),
    "reasons": (
        "Whatever has ended says why, and a finished run has nothing left open",
        """SELECT 'group ' || id FROM g
           WHERE (status IN ('dropped', 'failed') AND reason IS NULL)
              OR (status NOT IN ('dropped', 'failed', 'trained', 'evaluated')
                  AND (SELECT status FROM rb_runs WHERE id = :run) = 'finished')""",
    ),
    "leases": (
        "A leased group has one holder, and no rollout was accepted twice",
        """SELECT 'group ' || id FROM g
           WHERE (status IN ('sampling', 'scoring', 'teaching')) <> (worker_id IS NOT NULL)
           UNION ALL
           SELECT 'group ' || j.group_id FROM rb_trajectories j JOIN g ON g.id = j.group_id
           WHERE NOT g.given GROUP BY j.group_id, j.seed, j.origin HAVING count(*) > 1""",
    ),
    "failures": (
        "A reward or a teacher that failed gave NULL, and its rollout had no part in training",
        """SELECT 'trajectory ' || j.id FROM rb_trajectories j JOIN g ON g.id = j.group_id
           WHERE NOT g.given AND (
               (coalesce(j.reward, j.advantage) IS NULL AND j.left_out IS NULL
                AND g.trained_count > 0
                AND NOT EXISTS (SELECT 1 FROM rb_teacher_scores WHERE trajectory_id = j.id))
               OR EXISTS (SELECT 1 FROM rb_teacher_scores t
                          WHERE t.trajectory_id = j.id AND t.counted AND t.error IS NOT NULL
                            AND (t.logprob IS NOT NULL
                                 OR (j.left_out IS NULL AND g.trained_count > 0)))
               OR (j.left_out = 'no_score' AND j.advantage IS NOT NULL)
               OR (j.reward IS NOT NULL AND (SELECT min(CASE WHEN error IS NULL THEN 0 ELSE 1 END)
                   FROM rb_scores WHERE trajectory_id = j.id AND counted) = 1)
               OR EXISTS (SELECT 1 FROM rb_scores c WHERE c.trajectory_id = j.id
                          AND c.error IS NOT NULL AND c.value IS NOT NULL))""",
    ),
    "agreement": (
        "Sampler and learner agreed on every version that was checked",
        f"""SELECT 'step ' || step FROM (
                SELECT step, on_policy_gap, {_limit("max_logprob_gap", "s.id")} AS allowed,
                    (SELECT gap FROM rb_versions WHERE run_id = :run AND version = s.version) AS gap
                FROM s) AS x
            WHERE on_policy_gap > allowed
               OR (gap > allowed
                   AND gap > coalesce(:max_logprob_gap, 0.0)  -- it may be checked after a resume
                   AND gap > (SELECT coalesce(max((
                       SELECT value FROM rb_metrics
                       WHERE step_id = s.id AND name = 'limit/max_logprob_gap')), 0.0) FROM s))""",
    ),
    "versions": (
        "No version is visible in part, and a finished run has its last checkpoint",
        """SELECT 'version ' || version FROM v
           WHERE (files IS NULL AND (checkpoint IS NOT NULL OR probe IS NOT NULL))
              OR (checkpoint IS NULL AND version > 0
                  AND version = (SELECT max(version) FROM v WHERE NOT abandoned)
                  AND (SELECT status FROM rb_runs WHERE id = :run) = 'finished')""",
    ),
}
