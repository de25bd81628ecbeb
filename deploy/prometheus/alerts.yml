# Load with rule_files. The brokers' scrape job must be called ferryd.
groups:
  - name: tensorferry
    rules:
      - alert: FerryBrokerDown
        expr: up{job="ferryd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The broker at {{ $labels.instance }} does not answer. Read its log."

      - alert: FerryBrokerRestarted
        expr: resets(ferry_uptime_seconds[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The broker at {{ $labels.instance }} restarted, and lost what it held."

      - alert: FerryMessagesLost
        expr: increase(ferry_lost_messages_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Messages in {{ $labels.namespace }} were lost with their source or their mailbox's owner."

      - alert: FerryMessagesSetAside
        expr: increase(ferry_set_aside_messages_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Consumers in {{ $labels.namespace }} keep failing. Inspect queue/NAME.dead."

      - alert: FerryPoolNearlyFull
        expr: ferry_pool_used_bytes / (ferry_pool_size_bytes - ferry_pool_reserved_bytes) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} is nearly full. ferry stats shows who holds it."

      - alert: FerryAllocationsWaiting
        expr: ferry_pool_waiting_bytes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Clients wait for memory in pool {{ $labels.pool }}. Raise its size."

      - alert: FerryChannelFull
        expr: ferry_channels_full > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Senders wait on {{ $labels.channel }}. ferry stats shows for whom."

      - alert: FerryPeerDown
        expr: ferry_peer_down > 0 and max_over_time(ferry_peer_up[30m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The link to {{ $labels.peer }} broke and has not come back. Run ferry doctor."

      - alert: FerryStrangersRefused
        expr: increase(ferry_fabric_refused_total[10m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses connections. Compare keys and versions."

      - alert: FerryDescriptorsRunningOut
        expr: ferry_open_files / ferry_max_files > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is running out of descriptors. Raise LimitNOFILE."

      - alert: FerryReloadFailed
        expr: ferry_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} kept its old settings. Run ferryd --check."

      - alert: FerrySlowerPathInUse
        expr: ferry_fallback == 1
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} uses the fallback {{ $labels.name }}. See ferry stats."
