# Prometheus alert rules for an operator built on lapstrake.
groups:
  - name: lapstrake
    rules:
      - alert: OperatorStalled
        expr: |
          lapstrake_oldest_pass_age_seconds > 300
          or (
            min_over_time(lapstrake_queue_depth[10m]) > 0
            unless sum without (outcome) (increase(lapstrake_passes_total[10m])) > 0
          ) and on (job, instance) min_over_time(lapstrake_leader[10m]) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.controller }} has a pass that does not end, or work that it does not start."
      - alert: OperatorHasNoLeader
        expr: |
          sum by (cluster, namespace, job, operator) (lapstrake_leader) == 0
          or sum by (cluster, namespace, job, operator) (lapstrake_leader)
            < max by (cluster, namespace, job, operator) (lapstrake_shards)
          or max by (cluster, namespace, job, operator) (max_over_time(lapstrake_leader[6h]))
            unless max by (cluster, namespace, job, operator) (lapstrake_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.operator }}, or one of its shards, has no leader that Prometheus can scrape."
      - alert: OperatorSlotsUnserved
        expr: sum by (cluster, namespace, job, operator) (lapstrake_slots_served) < 256
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The replicas of {{ $labels.operator }} serve only {{ $value }} of 256 slots."
      - alert: OperatorDeaf
        expr: lapstrake_watches_down > 0 or lapstrake_watch_silence_seconds > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.controller }} does not hear of changes to {{ $labels.kind }}; /readyz says why."
      - alert: OperatorFailing
        expr: lapstrake_failing_primaries + lapstrake_undecodable_objects > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.controller }} has primaries that keep failing; its log and the inspector name them."
      - alert: OperatorFighting
        expr: increase(lapstrake_fights_total[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Someone keeps undoing the writes of {{ $labels.controller }}; its log names their field manager."
      - alert: OperatorCertificateFailing
        expr: lapstrake_webhook_certificate_failures > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.service }} cannot be renewed or trusted; /readyz says why."
