# Prometheus reads this file as it is. The chart narrows job="penchant" to its release, and can
# replace the threshold that ends an expression.
groups:
  - name: penchant
    rules:
      - alert: PenchantDown
        expr: absent(up{job="penchant"}) or max by (namespace, job) (up{job="penchant"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers its scrape.
          description: A server that cannot start gives the cause in the last line of its log.

      # Probes and scrapes are left out: they would dilute the share, and a draining pod fails one on purpose.
      - alert: PenchantErrors
        expr: |
          sum by (namespace, job) (rate(penchant_requests_total{job="penchant", route=~"/v1/.*|/v2/.*/infer", status=~"5.."}[5m]))
          / sum by (namespace, job) (rate(penchant_requests_total{job="penchant", route=~"/v1/.*|/v2/.*/infer"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          description: penchant_refusals_total gives the reason for each 503. If it is overloaded or deadline, add replicas.

      - alert: PenchantSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, model, route, le) (
            rate(penchant_request_seconds_bucket{job="penchant", route=~"/v1/score|/v1/rank|/v2/.*/infer", model!~"none|unknown"}[5m])
          ))
          > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of {{ $labels.route }} with {{ $labels.model }} is {{ $value | humanizeDuration }}."
          description: Look at its stages. Time in queue calls for replicas, and time in history for a look at the store.

      # The gauge covers a server with no traffic, and the counters a lost shard that the gauge's poll misses.
      - alert: PenchantStoreLost
        expr: |
          count by (namespace, job) (
            penchant_store_up{job="penchant"} == 0
            or rate(penchant_refusals_total{job="penchant", reason="store_down"}[1m]) > 0
            or rate(penchant_degraded_total{job="penchant"}[1m]) > 0
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Histories cannot be read or written.
          description: Requests get a 503, or are scored without history. The server's log has the cause.

      - alert: PenchantStoreEmptied
        expr: |
          count by (namespace, job) (penchant_store_emptied{job="penchant"} == 1)
        labels: {severity: critical}
        annotations:
          summary: Redis has lost its data.
          description: It was flushed, or restarted empty. Load a dump or a log with `penchant ingest`.

      - alert: PenchantWritesFail
        expr: sum by (namespace, job) (rate(penchant_store_write_failures_total{job="penchant"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Events and impressions are not being stored.
          description: The store may be full. The server's log has the cause.

      - alert: PenchantStoreFilling
        expr: max by (namespace, job) (penchant_store_memory_used_ratio{job="penchant"}) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Redis has used {{ $value | humanizePercentage }} of its maxmemory."
          description: When it is full it refuses writes. Give it more, or set --keep-impressions-days.

      - alert: PenchantCountingBehind
        expr: max by (namespace, job) (penchant_counting_backlog_seconds{job="penchant"}) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The items' counters are {{ $value | humanizeDuration }} behind."
          description: Nothing is lost, but scores use old signals. Add workers, unless the log shows that the store fails.

      # Signals also fade on a quiet night, when it harms nobody.
      - alert: PenchantSignalsFaded
        expr: |
          (
            1 - min by (namespace, job, model) (penchant_signals_readable{job="penchant"})
            and sum by (namespace, job, model) (increase(penchant_stage_seconds_count{job="penchant", stage="score"}[10m])) >= 100
          )
          > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is scoring without {{ $value | humanizePercentage }} of the items' signals."
          description: Far fewer events or impressions arrive than in its training log. Check that they are still sent.

      # Against the hours before, because the usual share differs from shop to shop. A few requests prove nothing.
      - alert: PenchantColdUsersJumped
        expr: |
          sum by (namespace, job) (increase(penchant_cold_users_total{job="penchant"}[10m]))
          / (sum by (namespace, job) (increase(penchant_stage_seconds_count{job="penchant", stage="score"}[10m])) >= 100)
          - sum by (namespace, job) (increase(penchant_cold_users_total{job="penchant"}[6h] offset 30m))
          / sum by (namespace, job) (increase(penchant_stage_seconds_count{job="penchant", stage="score"}[6h] offset 30m))
          > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A further {{ $value | humanizePercentage }} of requests are for users with no history."
          description: The store may have been emptied, its namespace changed, or callers may spell user ids differently.

      # With 500 clicks, chance alone moves the ratio by about 5%. Models that only rank predict none.
      - alert: PenchantCalibrationDrifted
        expr: |
          abs(
            sum by (namespace, job, model) (increase(penchant_clicks_total{job="penchant"}[6h]))
            / (sum by (namespace, job, model) (increase(penchant_predicted_clicks_total{job="penchant"}[6h])) >= 500)
            - 1
          )
          > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The real clicks of {{ $labels.model }} are {{ $value | humanizePercentage }} away from those it predicts."
          description: Clicks or scores may no longer be sent, or the model is stale. `penchant results` shows since when.

      # Both sides count only what comes within the attribution window. Purchases are rare, so this takes a day.
      - alert: PenchantOutcomeDrifted
        expr: |
          abs(
            sum by (namespace, job, model, outcome) (increase(penchant_outcomes_total{job="penchant"}[1d]))
            / (sum by (namespace, job, model, outcome) (increase(penchant_predicted_outcomes_total{job="penchant"}[1d])) >= 500)
            - 1
          )
          > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} gets {{ $labels.outcome }} {{ $value | humanizePercentage }} more or less often than it predicts."
          description: Those events may no longer be sent, or the model is stale. `penchant results` shows each prediction.

      - alert: PenchantModelsUnreachable
        expr: count by (namespace, job) (penchant_models_up{job="penchant"} == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The bucket of models cannot be read.
          description: The current versions serve on, but no new one is taken, and a new pod cannot start.

      - alert: PenchantModelRejected
        expr: max by (namespace, job, model) (penchant_model_rejected{job="penchant"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A version of {{ $labels.model }} fails its checks, and is not being served."
          description: The server's log has the cause. Publish the version again, or remove it.
