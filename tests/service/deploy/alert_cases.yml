# For `promtool test rules`. Only the runs named "ill", and the API that is down, may raise alerts.
rule_files: [../../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="rollbook", instance="down"}', values: 0x60}
      - {series: 'up{job="rollbook", instance="up"}', values: 1x60}
      - {series: 'rollbook_run_status{run="ill too", status="interrupted"}', values: 1x60}

      - {series: 'rollbook_run_status{run="ill", status="running"}', values: 1x60}
      - {series: 'rollbook_last_step_timestamp_seconds{run="ill"}', values: 0x60}
      - {series: 'rollbook_groups{run="ill", status="sampling"}', values: 4x60}
      - {series: 'rollbook_scores_total{run="ill", function="judge"}', values: 0+100x60}
      - {series: 'rollbook_score_errors_total{run="ill", function="judge"}', values: 0+10x60}
      - {series: 'rollbook_tool_calls_total{run="ill"}', values: 0+100x60}
      - {series: 'rollbook_tool_errors_total{run="ill", failure="toolfailed"}', values: 0+50x60}
      - {series: 'rollbook_restarts_total{run="ill", role="sampler"}', values: 0x40 1x5 2x15}
      - {series: 'rollbook_logprob_gap{run="ill"}', values: 0.06x60}
      - {series: 'rollbook_logprob_gap_limit{run="ill"}', values: 0.1x60}
      - {series: 'rollbook_skipped_steps_total{run="ill"}', values: 0+1x60}

      - {series: 'rollbook_run_status{run="well", status="running"}', values: 1x60}
      - {series: 'rollbook_last_step_timestamp_seconds{run="well"}', values: 0+60x60}
      - {series: 'rollbook_groups{run="well", status="sampling"}', values: 4x60}
      - {series: 'rollbook_scores_total{run="well", function="judge"}', values: 0+100x60}
      - {series: 'rollbook_score_errors_total{run="well", function="judge"}', values: 0+1x60}
      - {series: 'rollbook_tool_calls_total{run="well"}', values: 0+100x60}
      - {series: 'rollbook_tool_errors_total{run="well", failure="formaterror"}', values: 0+50x60}
      - {series: 'rollbook_restarts_total{run="well", role="sampler"}', values: 0x40 1x20}
      - {series: 'rollbook_logprob_gap{run="well"}', values: 0.001x60}
      - {series: 'rollbook_logprob_gap_limit{run="well"}', values: 0.1x60}
      - {series: 'rollbook_skipped_steps_total{run="well"}', values: 0x40 1x20}

      - {series: 'rollbook_run_status{run="unfed", status="running"}', values: 1x60}
      - {series: 'rollbook_last_step_timestamp_seconds{run="unfed"}', values: 0x60}
      - {series: 'rollbook_groups{run="unfed", status="sampling"}', values: 0x60}
      - {series: 'rollbook_groups{run="unfed", status="ready"}', values: 3x60}
      - {series: 'rollbook_workers_waiting{run="unfed", role="learner"}', values: 1x60}
      - {series: 'rollbook_tasks_waiting{run="unfed"}', values: 0x60}

      - {series: 'rollbook_run_status{run="ill learner", status="running"}', values: 1x60}
      - {series: 'rollbook_last_step_timestamp_seconds{run="ill learner"}', values: 0x60}
      - {series: 'rollbook_groups{run="ill learner", status="ready"}', values: 8x60}
    promql_expr_test:
      - expr: count by (alertname, run, instance) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples:
          - {labels: '{alertname="RollbookApiDown", instance="down"}', value: 1}
          - {labels: '{alertname="RollbookRunFailed", run="ill too"}', value: 1}
          - {labels: '{alertname="RollbookRunStalled", run="ill"}', value: 1}
          - {labels: '{alertname="RollbookRunStalled", run="ill learner"}', value: 1}
          - {labels: '{alertname="RollbookScoresFailing", run="ill"}', value: 1}
          - {labels: '{alertname="RollbookToolsFailing", run="ill"}', value: 1}
          - {labels: '{alertname="RollbookWorkersRestarting", run="ill"}', value: 1}
          - {labels: '{alertname="RollbookLogprobGapHigh", run="ill"}', value: 1}
          - {labels: '{alertname="RollbookStepsSkipped", run="ill"}', value: 1}
