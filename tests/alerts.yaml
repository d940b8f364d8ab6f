# For `promtool test rules`. Each alert fires for its own fault, and for nothing else here.
rule_files: [../docs/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'lapstrake_leader{instance="leader",operator="o"}', values: 1x30}
      - {series: 'lapstrake_leader{instance="standby",operator="o"}', values: 0x30}
      - {series: 'lapstrake_leader{instance="alone",operator="headless"}', values: 0x30}
      - {series: 'lapstrake_shards{instance="leader",operator="o"}', values: 1x30}
      - {series: 'lapstrake_shards{instance="standby",operator="o"}', values: 1x30}
      - {series: 'lapstrake_leader{instance="only",operator="single"}', values: 1x30}
      - {series: 'lapstrake_shards{instance="only",operator="single"}', values: 1x30}
      - {series: 'lapstrake_leader{instance="sharded-0",operator="sharded"}', values: 1x30}
      - {series: 'lapstrake_shards{instance="sharded-0",operator="sharded"}', values: 2x30}
      - {series: 'lapstrake_leader{instance="sharded-1",operator="sharded"}', values: 1x30}
      - {series: 'lapstrake_shards{instance="sharded-1",operator="sharded"}', values: 2x30}
      - {series: 'lapstrake_leader{instance="shard-lost-its-lease-0",operator="shard-lost-its-lease"}', values: 1x30}
      - {series: 'lapstrake_shards{instance="shard-lost-its-lease-0",operator="shard-lost-its-lease"}', values: 2x30}
      - {series: 'lapstrake_leader{instance="shard-lost-its-lease-1",operator="shard-lost-its-lease"}', values: 1x9 0x20}
      - {series: 'lapstrake_shards{instance="shard-lost-its-lease-1",operator="shard-lost-its-lease"}', values: 2x30}
      - {series: 'lapstrake_leader{instance="shard-has-no-pod-0",operator="shard-has-no-pod"}', values: 1x30}
      - {series: 'lapstrake_shards{instance="shard-has-no-pod-0",operator="shard-has-no-pod"}', values: 2x30}
      - {series: 'lapstrake_leader{instance="gone",operator="unscraped"}', values: 1x9 stale}
      - {series: 'lapstrake_leader{instance="old",operator="updated"}', values: 1x9 stale}
      - {series: 'lapstrake_leader{instance="new",operator="updated"}', values: _x11 1x19}
      - {series: 'lapstrake_slots_served{instance="a",operator="moving"}', values: 128x28 128 256}
      - {series: 'lapstrake_slots_served{instance="b",operator="moving"}', values: 128x28 0 0}
      - {series: 'lapstrake_slots_served{instance="a",operator="short"}', values: 128x30}
      - {series: 'lapstrake_slots_served{instance="b",operator="short"}', values: 127x30}
      - {series: 'lapstrake_oldest_pass_age_seconds{instance="leader",controller="hung"}', values: 0+60x30}
      - {series: 'lapstrake_oldest_pass_age_seconds{instance="leader",controller="busy"}', values: 2x30}
      - {series: 'lapstrake_queue_depth{instance="leader",controller="stuck"}', values: 3x30}
      - {series: 'lapstrake_passes_total{instance="leader",controller="stuck",outcome="done"}', values: 7x30}
      - {series: 'lapstrake_queue_depth{instance="leader",controller="busy"}', values: 3x30}
      - {series: 'lapstrake_passes_total{instance="leader",controller="busy",outcome="done"}', values: 0+9x30}
      - {series: 'lapstrake_queue_depth{instance="standby",controller="busy"}', values: 9x30}
      - {series: 'lapstrake_watches_down{controller="c",kind="Down"}', values: 1x30}
      - {series: 'lapstrake_watches_down{controller="c",kind="Blip"}', values: 0x27 1 1 0}
      - {series: 'lapstrake_watch_silence_seconds{controller="c",kind="Silent"}', values: 0+60x30}
      - {series: 'lapstrake_watch_silence_seconds{controller="c",kind="Idle"}', values: 290x30}
      - {series: 'lapstrake_failing_primaries{controller="failing"}', values: 2x30}
      - {series: 'lapstrake_undecodable_objects{controller="failing"}', values: 0x30}
      - {series: 'lapstrake_failing_primaries{controller="recovered"}', values: 1x20 0x10}
      - {series: 'lapstrake_undecodable_objects{controller="recovered"}', values: 0x30}
      - {series: 'lapstrake_fights_total{controller="fighting"}', values: 0x4 1x4 2x4 3x4 4x4 5x5}
      - {series: 'lapstrake_fights_total{controller="peaceful"}', values: 4x30}
      - {series: 'lapstrake_webhook_certificate_failures{service="failing"}', values: 1x30}
      - {series: 'lapstrake_webhook_certificate_failures{service="installing"}', values: 0x25 1x5}
    promql_expr_test:
      - expr: count by (alertname, controller, kind, operator) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="OperatorStalled",controller="hung"}', value: 1}
          - {labels: '{alertname="OperatorStalled",controller="stuck"}', value: 1}
          - {labels: '{alertname="OperatorHasNoLeader",operator="headless"}', value: 1}
          - {labels: '{alertname="OperatorHasNoLeader",operator="shard-lost-its-lease"}', value: 1}
          - {labels: '{alertname="OperatorHasNoLeader",operator="shard-has-no-pod"}', value: 1}
          - {labels: '{alertname="OperatorHasNoLeader",operator="unscraped"}', value: 1}
          - {labels: '{alertname="OperatorSlotsUnserved",operator="short"}', value: 1}
          - {labels: '{alertname="OperatorDeaf",controller="c",kind="Down"}', value: 1}
          - {labels: '{alertname="OperatorDeaf",controller="c",kind="Silent"}', value: 1}
          - {labels: '{alertname="OperatorFailing",controller="failing"}', value: 1}
          - {labels: '{alertname="OperatorFighting",controller="fighting"}', value: 1}
          - {labels: '{alertname="OperatorCertificateFailing"}', value: 1}
