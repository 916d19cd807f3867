groups:
  - name: rollbook
    rules:
      - alert: RollbookApiDown
        expr: up{job="rollbook"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The API or its database does not answer, so no other alert can fire.

      - alert: RollbookRunFailed
        expr: rollbook_run_status{status=~"failed|interrupted"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Run {{ $labels.run }} is {{ $labels.status }}. `rollbook status` says why.

      # A run with no task, and too few groups for a step, is waiting to be fed, which is no fault.
      - alert: RollbookRunStalled
        expr: |
          time() - rollbook_last_step_timestamp_seconds > 1800
          and on (run) rollbook_run_status{status="running"} == 1
          and on (run) (
            rollbook_tasks_waiting > 0
            or rollbook_groups{status!="ready"} > 0
            or (rollbook_groups > 0 unless on (run) rollbook_workers_waiting{role="learner"} > 0)
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has work, but has taken no step for half an hour.

      - alert: RollbookScoresFailing
        expr: increase(rollbook_score_errors_total[10m]) / increase(rollbook_scores_total[10m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the scores of {{ $labels.function }} fail in run {{ $labels.run }}.

      - alert: RollbookToolsFailing
        expr: |
          increase(rollbook_tool_errors_total{failure="toolfailed"}[10m])
          / ignoring (failure) increase(rollbook_tool_calls_total[10m]) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the tool calls fail in run {{ $labels.run }}.

      - alert: RollbookWorkersRestarting
        expr: increase(rollbook_restarts_total[30m]) > 1.5
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} of run {{ $labels.run }} was replaced again within half an hour.

      - alert: RollbookLogprobGapHigh
        expr: |
          rollbook_logprob_gap > 0.5 * rollbook_logprob_gap_limit
          and on (run) rollbook_run_status{status="running"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The log-prob gap of run {{ $labels.run }} is over half of what stops it.

      - alert: RollbookStepsSkipped
        expr: increase(rollbook_skipped_steps_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} skips steps. `steps.skip_reason` says why.
