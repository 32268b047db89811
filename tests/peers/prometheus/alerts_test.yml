# For `promtool test rules`. Each alert fires where it should and stays quiet beside it.
rule_files:
  - ../../../deploy/prometheus/alerts.yml

tests:
  - name: a high share of drops or cut tasks fires; a low share, or a handful of calls, does not
    interval: 1m
    input_series:
      - { series: 'rollfit_requests_total{model_name="sick",outcome="passed"}', values: 0+80x30 }
      - { series: 'rollfit_requests_total{model_name="sick",outcome="dropped"}', values: 0+20x30 }
      - { series: 'rollfit_drops_total{model_name="sick",reason="timeout"}', values: 0+5x30 }
      - { series: 'rollfit_drops_total{model_name="sick",reason="aborted"}', values: 0+15x30 }
      - { series: 'rollfit_task_cuts_total{model_name="sick"}', values: 0+2x30 }
      - { series: 'rollfit_requests_total{model_name="busy",outcome="passed"}', values: 0+1000x30 }
      - { series: 'rollfit_drops_total{model_name="busy",reason="timeout"}', values: 0+40x30 }
      - { series: 'rollfit_task_cuts_total{model_name="busy"}', values: 0+9x30 }
      - { series: 'rollfit_requests_total{model_name="quiet",outcome="passed"}', values: 0+1x30 }
      - { series: 'rollfit_drops_total{model_name="quiet",reason="timeout"}', values: 0+0.5x30 }
      - { series: 'rollfit_task_cuts_total{model_name="quiet"}', values: 0+0.5x30 }
    alert_rule_test:
      - { eval_time: 4m, alertname: RollfitHighDropRate, exp_alerts: [] }
      - eval_time: 20m
        alertname: RollfitHighDropRate
        exp_alerts:
          - exp_labels: { model_name: sick, severity: warning }
            exp_annotations:
              summary: 20% of the calls to sick are dropped
              description: Run `rollfit report` for the reasons and the rollouts at fault.
      - eval_time: 20m
        alertname: RollfitTasksCut
        exp_alerts:
          - exp_labels: { model_name: sick, severity: warning }
            exp_annotations:
              summary: 2% of the calls to sick lose part of their task
              description: Filter long tasks out of the data, or raise the prompt cap or the window.

  - name: the breaker fires at once, and ends when it closes
    interval: 1m
    input_series:
      - { series: 'rollfit_breaker_open{instance="a"}', values: 0 0 1 1 0 }
    alert_rule_test:
      - { eval_time: 1m, alertname: RollfitBreakerOpen, exp_alerts: [] }
      - eval_time: 2m
        alertname: RollfitBreakerOpen
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: The breaker of a is open
              description: Too many rollouts had a placeholder or a cut task. Fix the cause, then POST /rollfit/breaker/reset.
      - { eval_time: 4m, alertname: RollfitBreakerOpen, exp_alerts: [] }

  - name: one mismatch or store error fires, even before the first scrape, and then clears
    interval: 1m
    input_series:
      - { series: 'rollfit_count_mismatches_total{instance="a",model_name="m"}', values: 1x29 2x30 }
      - { series: 'rollfit_count_mismatches_total{instance="b",model_name="m"}', values: 0x60 }
      - { series: 'rollfit_store_errors_total{instance="a"}', values: 1x29 2x30 }
      - { series: 'rollfit_store_errors_total{instance="b"}', values: 0x60 }
    alert_rule_test:
      - eval_time: 2m
        alertname: RollfitCountMismatch
        exp_alerts: &mismatch
          - exp_labels: { instance: a, model_name: m, severity: warning }
            exp_annotations:
              summary: a and the server count prompts for m differently
              description: Give rollfit the server's --tokenizer and --chat-template, then run `rollfit doctor`.
      - { eval_time: 25m, alertname: RollfitCountMismatch, exp_alerts: [] }
      - { eval_time: 32m, alertname: RollfitCountMismatch, exp_alerts: *mismatch }
      - { eval_time: 55m, alertname: RollfitCountMismatch, exp_alerts: [] }
      - eval_time: 2m
        alertname: RollfitStoreErrors
        exp_alerts: &store
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a cannot write its store
              description: Calls are not being recorded. Check the free space and permissions of the volume.
      - { eval_time: 25m, alertname: RollfitStoreErrors, exp_alerts: [] }
      - { eval_time: 32m, alertname: RollfitStoreErrors, exp_alerts: *store }
      - { eval_time: 55m, alertname: RollfitStoreErrors, exp_alerts: [] }

  - name: a lost upstream or gateway fires, and a short restart does not
    interval: 1m
    input_series:
      - { series: 'rollfit_upstreams{instance="a",state="down"}', values: 0 1 1 1 0 0 2x10 }
      - { series: 'rollfit_upstreams{instance="a",state="up"}', values: 3 2 2 2 3 3 1x10 }
      - { series: 'up{instance="a",job="rollfit"}', values: 1 1 1 0 1 1 0x10 }
      - { series: 'up{instance="b",job="other"}', values: 0x16 }
    alert_rule_test:
      - { eval_time: 3m, alertname: RollfitUpstreamLost, exp_alerts: [] }
      - eval_time: 12m
        alertname: RollfitUpstreamLost
        exp_alerts:
          - exp_labels: { instance: a, state: down, severity: critical }
            exp_annotations:
              summary: a cannot reach 2 of its upstreams
              description: GET /rollfit/status names them. Check vLLM's log.
      - { eval_time: 3m, alertname: RollfitDown, exp_alerts: [] }
      - eval_time: 12m
        alertname: RollfitDown
        exp_alerts:
          - exp_labels: { instance: a, job: rollfit, severity: critical }
            exp_annotations:
              summary: Prometheus cannot scrape a
              description: Check that rollfit is running, and read its log.
