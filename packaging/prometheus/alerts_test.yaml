# Each rule is quiet at 9 minutes, before its trouble begins, and fires at 20.
rule_files: [alerts.yaml]
evaluation_interval: 30s
tests:
  - interval: 1m
    input_series:
      - {series: 'plinth_disks_stalled{instance="a"}', values: 0x9 1x50}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertname="PlinthDiskStalled"}', exp_samples: []}
      - eval_time: 20m
        expr: count by (instance) (ALERTS{alertname="PlinthDiskStalled", alertstate="firing"})
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'plinth_disk_stalls_total{instance="a"}', values: 0x9 1+1x50}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertname="PlinthDiskStallsOften"}', exp_samples: []}
      - eval_time: 20m
        expr: count by (instance) (ALERTS{alertname="PlinthDiskStallsOften", alertstate="firing"})
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'plinth_backlog_bytes{instance="a"}', values: 40x9 60x50}
      - {series: 'plinth_backlog_budget_bytes{instance="a"}', values: 100x60}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertname="PlinthBacklogHigh"}', exp_samples: []}
      - eval_time: 20m
        expr: count by (instance) (ALERTS{alertname="PlinthBacklogHigh", alertstate="firing"})
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'plinth_log_failovers_total{instance="a"}', values: 0x14 1x45}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertname="PlinthLogFailedOver"}', exp_samples: []}
      - eval_time: 20m
        expr: count by (instance) (ALERTS{alertname="PlinthLogFailedOver", alertstate="firing"})
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'plinth_disk_full{instance="a"}', values: 0x9 1x50}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertname="PlinthDiskFull"}', exp_samples: []}
      - eval_time: 20m
        expr: count by (instance) (ALERTS{alertname="PlinthDiskFull", alertstate="firing"})
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'plinth_index_bytes{instance="a"}', values: 70x9 90x50}
      - {series: 'plinth_index_budget_bytes{instance="a"}', values: 100x60}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertname="PlinthMemoryHigh"}', exp_samples: []}
      - eval_time: 20m
        expr: count by (instance) (ALERTS{alertname="PlinthMemoryHigh", alertstate="firing"})
        exp_samples: [{labels: '{instance="a"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'plinth_index_bytes{instance="a"}', values: 90x9 110x50}
      - {series: 'plinth_index_budget_bytes{instance="a"}', values: 100x60}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertname="PlinthMemoryFull"}', exp_samples: []}
      - eval_time: 20m
        expr: count by (instance) (ALERTS{alertname="PlinthMemoryFull", alertstate="firing"})
        exp_samples: [{labels: '{instance="a"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'plinth_backup_unsaved_seconds{instance="a"}', values: 0.5x9 60+60x50}
      - {series: 'plinth_backup_failures_total{instance="a"}', values: 0x9 60+60x50}
      - {series: 'plinth_backup_gaps_total{instance="a"}', values: 0x19 1x40}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertname=~"PlinthBackup.*"}', exp_samples: []}
      - eval_time: 50m
        expr: count by (instance) (ALERTS{alertname=~"PlinthBackup.*", alertstate="firing"})
        exp_samples: [{labels: '{instance="a"}', value: 3}]

  # Each certificate is given as it stands at the start. A year's is due 30 days before its end, and urgent at 7.
  - interval: 1m
    input_series:
      # A year's, with 30 days and 10 minutes left.
      - {series: 'plinth_certificate_start_timestamp_seconds{file="month", self_renewing="false"}', values: -28944000+0x60}
      - {series: 'plinth_certificate_expiry_timestamp_seconds{file="month", self_renewing="false"}', values: 2592600+0x60}
      # A year's, with 7 days and 10 minutes left.
      - {series: 'plinth_certificate_start_timestamp_seconds{file="week", self_renewing="false"}', values: -30931200+0x60}
      - {series: 'plinth_certificate_expiry_timestamp_seconds{file="week", self_renewing="false"}', values: 605400+0x60}
      # A day's, with 8 hours left.
      - {series: 'plinth_certificate_start_timestamp_seconds{file="day", self_renewing="false"}', values: -57600+0x60}
      - {series: 'plinth_certificate_expiry_timestamp_seconds{file="day", self_renewing="false"}', values: 28800+0x60}
      # One that the member renews itself.
      - {series: 'plinth_certificate_start_timestamp_seconds{file="own", self_renewing="true"}', values: -31363200+0x60}
      - {series: 'plinth_certificate_expiry_timestamp_seconds{file="own", self_renewing="true"}', values: 172800+0x60}
    promql_expr_test:
      - eval_time: 9m
        expr: count by (file) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{file="week"}', value: 1}]
      - eval_time: 20m
        expr: count by (file) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{file="month"}', value: 1}, {labels: '{file="week"}', value: 2}]

  # One repair ends at 10 minutes, and is forgotten a day later. Another member's never ends.
  - interval: 1m
    input_series:
      - {series: 'plinth_repair_last_timestamp_seconds{instance="a"}', values: 0x9 600x1500}
      - {series: 'plinth_repair_in_progress{instance="a", kind="state"}', values: 0x4 1x4 0x1500}
      - {series: 'plinth_repair_in_progress{instance="b", kind="member"}', values: 1x30}
    promql_expr_test:
      - {eval_time: 9m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
      - eval_time: 20m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="PlinthRepaired", instance="a"}', value: 1}
          - {labels: '{alertname="PlinthRepairStuck", instance="b"}', value: 1}
      - {eval_time: 24h15m, expr: ALERTS, exp_samples: []}
