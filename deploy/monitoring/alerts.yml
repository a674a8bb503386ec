# These rules require the job name `narrowcast`. docs/operations.md has the remedy for each alert.
groups:
  - name: narrowcast
    rules:
      - alert: NarrowcastDown
        expr: sum(up{job="narrowcast"}) == 0 or absent(up{job="narrowcast"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica is reachable.

      - alert: NarrowcastReplicaDown
        expr: up{job="narrowcast"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The replica is unreachable, so its banks use the memory of the other replicas.

      - alert: NarrowcastRestarting
        expr: changes(process_start_time_seconds{job="narrowcast"}[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: The replica is restarting repeatedly. Check the end of its previous log.

      - alert: NarrowcastFailingCalls
        expr: |
          sum by (instance) (rate(narrowcast_calls_total{code=~"INTERNAL|UNKNOWN"}[5m]))
            / sum by (instance) (rate(narrowcast_calls_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of calls fail with INTERNAL or UNKNOWN.

      - alert: NarrowcastOverloaded
        expr: |
          sum by (instance) (rate(narrowcast_calls_total{code="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (instance) (rate(narrowcast_calls_total[5m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of calls fail with RESOURCE_EXHAUSTED. Add replicas or memory.

      - alert: NarrowcastCallsWait
        expr: |
          sum by (instance) (rate(narrowcast_queue_seconds_sum[5m]))
            / sum by (instance) (rate(narrowcast_queue_seconds_count[5m])) > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The mean queue time exceeds 0.5 s. Add replicas or CPUs.

      - alert: NarrowcastBanksDoNotFit
        expr: rate(narrowcast_bank_evictions_total[5m]) * 60 > 5
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Over 5 banks are evicted per minute. Add replicas or bank memory.

      - alert: NarrowcastRefusingCredentials
        expr: sum by (instance) (rate(narrowcast_calls_total{code="UNAUTHENTICATED"}[5m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A client is repeatedly calling with an invalid or missing token.

      - alert: NarrowcastGpuFailed
        expr: narrowcast_device_fallback{reason="gpu_failed"} == 1
        labels: { severity: warning }
        annotations:
          summary: GPU initialization failed, so the server uses the CPU. The log has the cause.

      - alert: NarrowcastCertificateExpiring
        expr: narrowcast_tls_expiry_timestamp_seconds - time() < 14 * 86400
        labels: { severity: warning }
        annotations:
          summary: The certificate expires within two weeks.

      - alert: NarrowcastWeightsChanged
        expr: narrowcast_changed_checkpoints > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A served file has changed, so its tensors cannot be loaded. Send the server SIGHUP.

      - alert: NarrowcastReloadFailed
        expr: narrowcast_weights_reload_failed == 1
        labels: { severity: warning }
        annotations:
          summary: The last reload failed, so the previous weights are served. The log has the cause.
