# Input for `promtool test rules`. Alerts must fire for the instance "bad" but not for "good".
rule_files: [../../deploy/monitoring/alerts.yml]

tests:
  - name: replicas fail one after the other
    interval: 1m
    input_series:
      - { series: 'up{job="narrowcast", instance="bad"}', values: "0x30" }
      - { series: 'up{job="narrowcast", instance="good"}', values: 1x15 0x15 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 9m, exp_samples: [] }
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="NarrowcastReplicaDown", instance="bad"}', value: 1 }
      - expr: *firing
        eval_time: 19m
        exp_samples:
          - { labels: '{alertname="NarrowcastReplicaDown", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastDown"}', value: 1 }

  - name: no scrape targets
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="NarrowcastDown"}', value: 1 }

  - name: values above and below each threshold
    interval: 1m
    input_series:
      - { series: 'up{job="narrowcast", instance="good"}', values: 1x40 }
      - { series: 'process_start_time_seconds{job="narrowcast", instance="bad"}', values: 1x20 2 3 4x20 }
      - { series: 'process_start_time_seconds{job="narrowcast", instance="good"}', values: 1x20 2 3x20 }
      - { series: 'narrowcast_calls_total{instance="bad", code="OK"}', values: 0+910x40 }
      - { series: 'narrowcast_calls_total{instance="bad", code="INTERNAL"}', values: 0+20x40 }
      - { series: 'narrowcast_calls_total{instance="bad", code="RESOURCE_EXHAUSTED"}', values: 0+60x40 }
      - { series: 'narrowcast_calls_total{instance="bad", code="UNAUTHENTICATED"}', values: 0+10x40 }
      - { series: 'narrowcast_calls_total{instance="good", code="INVALID_ARGUMENT"}', values: 0+950x40 }
      - { series: 'narrowcast_calls_total{instance="good", code="INTERNAL"}', values: 0+5x40 }
      - { series: 'narrowcast_calls_total{instance="good", code="RESOURCE_EXHAUSTED"}', values: 0+40x40 }
      - { series: 'narrowcast_calls_total{instance="good", code="UNAUTHENTICATED"}', values: 0+5x40 }
      - { series: 'narrowcast_queue_seconds_sum{instance="bad"}', values: 0+60x40 }
      - { series: 'narrowcast_queue_seconds_count{instance="bad"}', values: 0+100x40 }
      - { series: 'narrowcast_queue_seconds_sum{instance="good"}', values: 0+40x40 }
      - { series: 'narrowcast_queue_seconds_count{instance="good"}', values: 0+100x40 }
      - { series: 'narrowcast_bank_evictions_total{instance="bad"}', values: 0+6x40 }
      # Switching models causes a single burst of evictions.
      - { series: 'narrowcast_bank_evictions_total{instance="good"}', values: 0x35 500x5 }
      - { series: 'narrowcast_device_fallback{instance="bad", reason="gpu_failed"}', values: 1x40 }
      - { series: 'narrowcast_device_fallback{instance="good", reason="gpu_failed"}', values: "0x40" }
      - { series: 'narrowcast_device_fallback{instance="good", reason="no_gpu"}', values: 1x40 }
      - { series: 'narrowcast_tls_expiry_timestamp_seconds{instance="bad"}', values: 1200000x40 }
      - { series: 'narrowcast_tls_expiry_timestamp_seconds{instance="good"}', values: 1300000x40 }
      - { series: 'narrowcast_changed_checkpoints{instance="bad"}', values: 1x40 }
      # The files change shortly before each reload.
      - { series: 'narrowcast_changed_checkpoints{instance="good"}', values: 0x35 1x5 }
      - { series: 'narrowcast_weights_reload_failed{instance="bad"}', values: 1x40 }
      - { series: 'narrowcast_weights_reload_failed{instance="good"}', values: 1x30 0x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="NarrowcastRestarting", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastFailingCalls", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastOverloaded", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastCallsWait", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastBanksDoNotFit", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastRefusingCredentials", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastGpuFailed", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastCertificateExpiring", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastWeightsChanged", instance="bad"}', value: 1 }
          - { labels: '{alertname="NarrowcastReloadFailed", instance="bad"}', value: 1 }
