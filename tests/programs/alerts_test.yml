# For `promtool test rules`: one broker stays well, and everything happens to the other.
rule_files:
  - ../../deploy/prometheus/alerts.yml
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="well",job="ferryd"}', values: 1x60}
      - {series: 'up{instance="ill",job="ferryd"}', values: 1x30 0x30}
      - {series: 'ferry_uptime_seconds{instance="well"}', values: 0+60x60}
      - {series: 'ferry_uptime_seconds{instance="ill"}', values: 0+60x44 0+60x15}
      - {series: 'ferry_lost_messages_total{instance="well"}', values: 3x60}
      - {series: 'ferry_lost_messages_total{instance="ill"}', values: 0x44 1x15}
      - {series: 'ferry_set_aside_messages_total{instance="well"}', values: 3x60}
      - {series: 'ferry_set_aside_messages_total{instance="ill"}', values: 0x44 1x15}
      - {series: 'ferry_pool_size_bytes{instance="well"}', values: 800x60}
      - {series: 'ferry_pool_size_bytes{instance="ill"}', values: 800x60}
      - {series: 'ferry_pool_reserved_bytes{instance="well"}', values: 100x60}
      - {series: 'ferry_pool_reserved_bytes{instance="ill"}', values: 100x60}
      - {series: 'ferry_pool_used_bytes{instance="well"}', values: 600x60}
      - {series: 'ferry_pool_used_bytes{instance="ill"}', values: 0x30 690x30}
      - {series: 'ferry_pool_waiting_bytes{instance="well"}', values: 0x48 1x2 0x9}
      - {series: 'ferry_pool_waiting_bytes{instance="ill"}', values: 0x30 1x30}
      - {series: 'ferry_channels_full{instance="well",channel="queue/*"}', values: 0x48 1x2 0x9}
      - {series: 'ferry_channels_full{instance="ill",channel="queue/*"}', values: 0x30 1x30}
      - {series: 'ferry_peer_up{instance="well"}', values: 0x60}
      - {series: 'ferry_peer_up{instance="ill"}', values: 1x30 0x30}
      - {series: 'ferry_peer_down{instance="well"}', values: 1x60}
      - {series: 'ferry_peer_down{instance="ill"}', values: 0x30 1x30}
      - {series: 'ferry_fabric_refused_total{instance="well"}', values: 0x48 1x12}
      - {series: 'ferry_fabric_refused_total{instance="ill"}', values: 0x30 0+5x30}
      - {series: 'ferry_max_files{instance="well"}', values: 100x60}
      - {series: 'ferry_max_files{instance="ill"}', values: 100x60}
      - {series: 'ferry_open_files{instance="well"}', values: 50x60}
      - {series: 'ferry_open_files{instance="ill"}', values: 0x30 90x30}
      - {series: 'ferry_reload_failed{instance="well"}', values: 0x60}
      - {series: 'ferry_reload_failed{instance="ill"}', values: 0x30 1x30}
      - {series: 'ferry_fallback{instance="ill"}', values: _x30 1x30}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{instance="ill"}', value: 12}
