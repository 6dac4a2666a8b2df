# Alerts on Plinth's own metrics. Keep your etcd alerts beside them, for leaders, quorum and the quota.
groups:
  - name: plinth
    rules:
      - alert: PlinthDiskStalled
        expr: plinth_disks_stalled > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: A disk has been stalled for 30 seconds.
          description: Writes that need this disk wait. The log's disk stall lines name the disk and the call.
      - alert: PlinthDiskStallsOften
        expr: increase(plinth_disk_stalls_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: A disk has stalled more than three times in 15 minutes.
          description: Run plinth doctor on the log, and look for what shares the disk.
      - alert: PlinthBacklogHigh
        expr: plinth_backlog_bytes / plinth_backlog_budget_bytes > 0.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The backlog is over half of its budget.
          description: The disk is not keeping up. At the budget this member refuses work.
      - alert: PlinthLogFailedOver
        expr: increase(plinth_log_failovers_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The log has moved between its disks.
          description: One of them stalled. Writes go on while the other is healthy.
      - alert: PlinthDiskFull
        expr: plinth_disk_full > 0
        labels: {severity: critical}
        annotations:
          summary: A disk is full.
          description: Puts and lease grants are refused. Free some space, or delete keys and compact.
      - alert: PlinthMemoryHigh
        expr: plinth_index_bytes / plinth_index_budget_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The index of keys and revisions is over 80% of its memory budget.
          description: See who has the keys with plinth top --sort keys, compact sooner, or raise the memory limit.
      - alert: PlinthMemoryFull
        expr: plinth_index_bytes > plinth_index_budget_bytes
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The index of keys and revisions is over its memory budget.
          description: Puts and lease grants are refused. Delete keys and compact, or raise the memory limit.

      - alert: PlinthBackupBehind
        expr: plinth_backup_unsaved_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Writes have been missing from the backup for over a minute.
          description: A lost disk would lose them. The member's log says why the destination does not take them.
      - alert: PlinthBackupFailing
        expr: increase(plinth_backup_failures_total[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Writing or tidying the backup keeps failing.
          description: Read the member's log, and run plinth backup verify.
      - alert: PlinthBackupGap
        expr: increase(plinth_backup_gaps_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: History was compacted before the backup had it.
          description: The member takes a new base by itself. plinth backup list shows which moments cannot be restored.

      # The share of its life keeps a short-lived certificate quiet while a tool renews it on time.
      - alert: PlinthCertificateDue
        expr: |
          plinth_certificate_expiry_timestamp_seconds{self_renewing="false"} - time()
            < clamp_max((plinth_certificate_expiry_timestamp_seconds - plinth_certificate_start_timestamp_seconds) / 5, 30 * 86400)
        labels: {severity: warning}
        annotations:
          summary: The certificate {{ $labels.file }} is due for renewal.
          description: Replace the file, or run kubeadm certs renew all. The member picks it up without a restart.
      - alert: PlinthCertificateExpiring
        expr: |
          plinth_certificate_expiry_timestamp_seconds{self_renewing="false"} - time()
            < clamp_max((plinth_certificate_expiry_timestamp_seconds - plinth_certificate_start_timestamp_seconds) / 20, 7 * 86400)
        labels: {severity: critical}
        annotations:
          summary: The certificate {{ $labels.file }} is about to expire, or has expired.
          description: Once it has, connections that rely on it are refused, and the member is not ready. Replace the file now.

      - alert: PlinthRepaired
        expr: time() - (plinth_repair_last_timestamp_seconds > 0) < 86400
        labels: {severity: warning}
        annotations:
          summary: The member has repaired itself in the last day.
          description: Its data was damaged or lost, so check its disk. The member's log says what it found.
      - alert: PlinthRepairStuck
        expr: plinth_repair_in_progress > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The member has been repairing itself for 15 minutes.
          description: It serves no client meanwhile, and the cluster has one member less to lose. Its log and /readyz say what it waits for.
