# Prometheus alert rules for resurge. Give each group a job of its own, with "resurge" in its name.
groups:
  - name: resurge
    rules:
      - alert: ResurgeDown
        expr: up{job=~".*resurge.*"} == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "resurge at {{ $labels.instance }} can't be scraped"
      - alert: ResurgeStalled
        expr: resurge_stalled == 1 unless (resurge_outage == 1 or resurge_over_limit == 1)
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.topic }} has work and nothing moves; run resurge status"
      - alert: ResurgeOutage
        expr: resurge_outage == 1
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Every call for {{ $labels.topic }} fails; run resurge status"
      - alert: ResurgeOverLimit
        expr: resurge_over_limit == 1
        for: 0m
        labels: { severity: page }
        annotations:
          summary: "dead_letter.limit has paused {{ $labels.topic }}; run resurge dlt summary"
      - alert: ResurgeLagging
        expr: max by (job, topic) (resurge_lag_age_seconds unless resurge_paused == 1) > 900
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.topic }} is over 15 minutes behind; run resurge status"
      - alert: ResurgeRetriesOverdue
        expr: sum by (job, topic) (resurge_overdue unless resurge_paused == 1) > 0
        for: 15m
        labels: { severity: page }
        annotations:
          summary: "Retries of {{ $labels.topic }} are due and don't run; run resurge status"
      - alert: ResurgeRetentionNear
        expr: count by (job, topic) (resurge_retention_left_seconds < resurge_lag_age_seconds) > 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Unread records of {{ $labels.topic }} have used half of their retention; raise retention.ms"
      - alert: ResurgeRecordsLost
        expr: increase(resurge_offsets_lost_total[10m]) + increase(resurge_parked_lost_total[10m]) > 0
        for: 0m
        labels: { severity: page }
        annotations:
          summary: "Records were deleted before they were handled; the log names them"
      - alert: ResurgeWritesFailing
        expr: rate(resurge_write_failures_total[2m]) + rate(resurge_commit_failures_total[2m]) > 0
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "Writes or commits keep failing; run resurge doctor"
      - alert: ResurgeDeadLetterFlood
        expr: >-
          sum by (job) (increase(resurge_dead_letters_total[5m])) > 50
          and sum by (job) (increase(resurge_dead_letters_total[5m])) > sum by (job) (increase(resurge_handled_total[5m])) / 20
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "Over 5% of records are dead-lettered; run resurge dlt summary"
      - alert: ResurgeDeadLetters
        expr: sum by (job) (increase(resurge_dead_letters_total[1h])) > 0
        for: 0m
        labels: { severity: ticket }
        annotations:
          summary: "There are new dead letters; run resurge dlt summary"
      - alert: ResurgeLongPause
        expr: max by (job, topic) (resurge_paused) == 1
        for: 4h
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.topic }} has been paused for 4 hours; resurge status says by whom"
