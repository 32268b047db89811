groups:
  - name: rollfit
    rules:
      # Both shares also ask for ten such calls, so that one bad call in a quiet run pages nobody.
      - alert: RollfitHighDropRate
        expr: |
          sum by (model_name) (increase(rollfit_drops_total[10m]))
            / sum by (model_name) (increase(rollfit_requests_total[10m])) > 0.05
          and sum by (model_name) (increase(rollfit_drops_total[10m])) >= 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model_name }} are dropped"
          description: Run `rollfit report` for the reasons and the rollouts at fault.

      - alert: RollfitTasksCut
        expr: |
          sum by (model_name) (increase(rollfit_task_cuts_total[10m]))
            / sum by (model_name) (increase(rollfit_requests_total[10m])) > 0.01
          and sum by (model_name) (increase(rollfit_task_cuts_total[10m])) >= 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.model_name }} lose part of their task"
          description: Filter long tasks out of the data, or raise the prompt cap or the window.

      - alert: RollfitBreakerOpen
        expr: rollfit_breaker_open == 1
        labels:
          severity: critical
        annotations:
          summary: The breaker of {{ $labels.instance }} is open
          description: Too many rollouts had a placeholder or a cut task. Fix the cause, then POST /rollfit/breaker/reset.

      # increase() misses a counter that is already above zero at its first scrape; `unless` finds it.
      - alert: RollfitCountMismatch
        expr: |
          increase(rollfit_count_mismatches_total[15m]) > 0
          or (rollfit_count_mismatches_total > 0 unless rollfit_count_mismatches_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} and the server count prompts for {{ $labels.model_name }} differently"
          description: Give rollfit the server's --tokenizer and --chat-template, then run `rollfit doctor`.

      - alert: RollfitStoreErrors
        expr: |
          increase(rollfit_store_errors_total[15m]) > 0
          or (rollfit_store_errors_total > 0 unless rollfit_store_errors_total offset 15m)
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot write its store"
          description: Calls are not being recorded. Check the free space and permissions of the volume.

      # Five minutes lets vLLM restart or load a model.
      - alert: RollfitUpstreamLost
        expr: rollfit_upstreams{state="down"} > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $value }} of its upstreams"
          description: GET /rollfit/status names them. Check vLLM's log.

      # A gateway that is down exports none of the metrics above.
      - alert: RollfitDown
        expr: up{job="rollfit"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}
          description: Check that rollfit is running, and read its log.
