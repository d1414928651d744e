# Example Prometheus rules for tallynode; see systemd.md. Adjust the times to your tasks.
groups:
  - name: tallynode
    rules:
      - alert: TallynodeDown
        expr: up{job="tallynode"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: TallynodeJournalFails
        expr: tallynode_journal_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The journal fails, so nothing is sold or bought. `tallynode status` says why."

      - alert: TallynodeServiceFails
        expr: tallynode_service_state{state="failing"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} sells nothing. `tallynode status` says why."

      - alert: TallynodeUnresolved
        expr: tallynode_unresolved > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} {{ $labels.queue }} need you. Run `tallynode unresolved`."

      - alert: TallynodeUnresolvedForADay
        expr: tallynode_unresolved_oldest_seconds > 86400
        labels: {severity: critical}
        annotations:
          summary: "One of the unresolved {{ $labels.queue }} has waited for over a day."

      - alert: TallynodeTasksFail
        expr: |
          sum without (outcome) (rate(tallynode_tasks_total{outcome=~"failed|interrupted"}[15m]))
            / sum without (outcome) (rate(tallynode_tasks_total[15m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the tasks of {{ $labels.service }} fail."

      - alert: TallynodeServiceFull
        expr: tallynode_slots_used >= tallynode_slots > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} is at max_in_flight, and turns buyers away."

      - alert: TallynodeSpendNearLimit
        expr: tallynode_spent_today > 0.9 * tallynode_spend_limit
        labels: {severity: warning}
        annotations:
          summary: "Over 90% of max_per_day for {{ $labels.asset }} is spent."

      - alert: TallynodeFacilitatorDown
        expr: tallynode_facilitator_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No quotes are given. Run `tallynode status` for the cause."

      - alert: TallynodePayoutsOverdue
        expr: tallynode_payouts_overdue > 0
        labels: {severity: warning}
        annotations:
          summary: "Withdrawals are not being sent. Run `tallynode unresolved`."

      - alert: TallynodeSlowDisk
        expr: histogram_quantile(0.99, rate(tallynode_journal_commit_seconds_bucket[10m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Commits take over 250 ms, and every task waits for several."

      - alert: TallynodePeerDown
        expr: tallynode_peer_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "There is no link to {{ $labels.peer }}."
