# Run with: promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: an idle topic pages nobody
    interval: 1m
    input_series:
      - { series: 'up{job="resurge"}', values: "1x120" }
      - { series: 'resurge_stalled{job="resurge",topic="orders"}', values: "0x120" }
      - { series: 'resurge_outage{job="resurge",topic="orders"}', values: "0x120" }
      - { series: 'resurge_over_limit{job="resurge",topic="orders"}', values: "0x120" }
      - { series: 'resurge_paused{job="resurge",topic="orders",partition="0"}', values: "0x120" }
      - { series: 'resurge_lag{job="resurge",topic="orders",partition="0"}', values: "0x120" }
      - { series: 'resurge_lag_age_seconds{job="resurge",topic="orders",partition="0"}', values: "0x120" }
      - { series: 'resurge_overdue{job="resurge",topic="orders",partition="0"}', values: "0x120" }
      - { series: 'resurge_handled_total{job="resurge"}', values: "500x120" }
      - { series: 'resurge_dead_letters_total{job="resurge"}', values: "3x120" }
      - { series: 'resurge_retention_left_seconds{job="resurge",topic="orders",partition="0"}', values: "604800x120" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples: []

  - name: retries that are not yet due page nobody
    interval: 1m
    input_series:
      - { series: 'up{job="resurge"}', values: "1x120" }
      - { series: 'resurge_stalled{job="resurge",topic="orders"}', values: "0x120" }
      - { series: 'resurge_outage{job="resurge",topic="orders"}', values: "0x120" }
      - { series: 'resurge_over_limit{job="resurge",topic="orders"}', values: "0x120" }
      - { series: 'resurge_paused{job="resurge",topic="orders",partition="0"}', values: "0x120" }
      - { series: 'resurge_lag{job="resurge",topic="orders",partition="0"}', values: "0x120" }
      - { series: 'resurge_lag_age_seconds{job="resurge",topic="orders",partition="0"}', values: "0x120" }
      - { series: 'resurge_overdue{job="resurge",topic="orders",partition="0"}', values: "0x120" }
      - { series: 'resurge_handled_total{job="resurge"}', values: "500x120" }
      - { series: 'resurge_dead_letters_total{job="resurge"}', values: "3x120" }
      - { series: 'resurge_waiting{job="resurge",topic="orders",partition="0"}', values: "20x120" }
      - { series: 'resurge_parked{job="resurge",topic="orders",partition="0"}', values: "5000x120" }
      - { series: 'resurge_retention_left_seconds{job="resurge",topic="orders",partition="0"}', values: "604800-60x120" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples: []

  - name: a pause pages nobody
    interval: 1m
    input_series:
      - { series: 'resurge_paused{job="resurge",topic="orders",partition="0"}', values: "1x120" }
      - { series: 'resurge_lag_age_seconds{job="resurge",topic="orders",partition="0"}', values: "0+60x120" }
      - { series: 'resurge_overdue{job="resurge",topic="orders",partition="0"}', values: "9x120" }
      - { series: 'resurge_retention_left_seconds{job="resurge",topic="orders",partition="0"}', values: "604800-60x120" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples: []

  - name: a long pause is a ticket, and pages before retention overtakes it
    interval: 1m
    input_series:
      - { series: 'resurge_paused{job="resurge",topic="orders",partition="0"}', values: "1x300" }
      - { series: 'resurge_lag_age_seconds{job="resurge",topic="orders",partition="0"}', values: "0+60x300" }
      - { series: 'resurge_retention_left_seconds{job="resurge",topic="orders",partition="0"}', values: "28800-60x300" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5h
        exp_samples:
          - { labels: '{alertname="ResurgeLongPause"}', value: 1 }
          - { labels: '{alertname="ResurgeRetentionNear"}', value: 1 }

  - name: an outage pages once
    interval: 1m
    input_series:
      - { series: 'resurge_outage{job="resurge",topic="orders"}', values: "1x10" }
      - { series: 'resurge_stalled{job="resurge",topic="orders"}', values: "1x10" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="ResurgeOutage"}', value: 1 }

  - name: a stall, a tripped limit and a dead member page
    interval: 1m
    input_series:
      - { series: 'resurge_stalled{job="resurge",topic="orders"}', values: "1x10" }
      - { series: 'resurge_over_limit{job="resurge",topic="refunds"}', values: "1x10" }
      - { series: 'up{job="resurge"}', values: "0x10" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="ResurgeStalled"}', value: 1 }
          - { labels: '{alertname="ResurgeOverLimit"}', value: 1 }
          - { labels: '{alertname="ResurgeDown"}', value: 1 }

  - name: lag and overdue retries page
    interval: 1m
    input_series:
      - { series: 'resurge_paused{job="resurge",topic="orders",partition="0"}', values: "0x30" }
      - { series: 'resurge_lag_age_seconds{job="resurge",topic="orders",partition="0"}', values: "1000+60x30" }
      - { series: 'resurge_overdue{job="resurge",topic="orders",partition="0"}', values: "9x30" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ResurgeLagging"}', value: 1 }
          - { labels: '{alertname="ResurgeRetriesOverdue"}', value: 1 }

  - name: a few dead letters are a ticket
    interval: 1m
    input_series:
      - { series: 'resurge_handled_total{job="resurge"}', values: "0+10000x30" }
      - { series: 'resurge_dead_letters_total{job="resurge"}', values: "0+20x30" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ResurgeDeadLetters"}', value: 1 }

  - name: a flood of them pages
    interval: 1m
    input_series:
      - { series: 'resurge_handled_total{job="resurge"}', values: "0+100x30" }
      - { series: 'resurge_dead_letters_total{job="resurge"}', values: "0+100x30" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ResurgeDeadLetters"}', value: 1 }
          - { labels: '{alertname="ResurgeDeadLetterFlood"}', value: 1 }

  - name: lost records and failing writes page
    interval: 1m
    input_series:
      - { series: 'resurge_offsets_lost_total{job="resurge"}', values: "0x14 9x10" }
      - { series: 'resurge_parked_lost_total{job="resurge"}', values: "0x30" }
      - { series: 'resurge_write_failures_total{job="resurge"}', values: "0+10x30" }
      - { series: 'resurge_commit_failures_total{job="resurge"}', values: "0x30" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ResurgeRecordsLost"}', value: 1 }
          - { labels: '{alertname="ResurgeWritesFailing"}', value: 1 }
