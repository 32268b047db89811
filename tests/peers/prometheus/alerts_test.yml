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

  - name: many wasted tokens fire; a low share, or a handful of calls, does not
    interval: 1m
    input_series:
      - { series: 'rollfit_wasted_tokens_total{model_name="sick"}', values: 0+250x40 }
      - { series: 'rollfit_reply_tokens_sum{model_name="sick"}', values: 0+750x40 }
      - { series: 'rollfit_notes_total{model_name="sick",note="rerun"}', values: 0+5x40 }
      - { series: 'rollfit_wasted_tokens_total{model_name="busy"}', values: 0+40x40 }
      - { series: 'rollfit_reply_tokens_sum{model_name="busy"}', values: 0+960x40 }
      - { series: 'rollfit_notes_total{model_name="busy",note="rerun"}', values: 0+5x40 }
      - { series: 'rollfit_wasted_tokens_total{model_name="quiet"}', values: 0+250x40 }
      - { series: 'rollfit_reply_tokens_sum{model_name="quiet"}', values: 0+750x40 }
      - { series: 'rollfit_notes_total{model_name="quiet",note="rerun"}', values: 0+0.1x40 }
    alert_rule_test:
      - eval_time: 35m
        alertname: RollfitTokensWasted
        exp_alerts:
          - exp_labels: { model_name: sick, severity: warning }
            exp_annotations:
              summary: Aborts waste 25% of the tokens of sick, which favours short replies
              description: Start vLLM with --middleware rollfit.middleware.Middleware, so that aborted replies go on.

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
              description: Calls are refused while that lasts. The gateway's log has the cause and the remedy.
      - { eval_time: 25m, alertname: RollfitStoreErrors, exp_alerts: [] }
      - { eval_time: 32m, alertname: RollfitStoreErrors, exp_alerts: *store }
      - { eval_time: 55m, alertname: RollfitStoreErrors, exp_alerts: [] }

  - name: a lost upstream or gateway fires, and a short restart does not
    interval: 1m
    input_series:
      - { series: 'rollfit_upstreams{instance="a",state="down"}', values: 0 1 1 1 0 0 2x10 }
      - { series: 'rollfit_upstreams{instance="a",state="up"}', values: 3 2 2 2 3 3 1x10 }
      - { series: 'rollfit_upstreams_failing{instance="a"}', values: 0 1 1 1 0 0 2x10 }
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
      - { eval_time: 3m, alertname: RollfitUpstreamFailing, exp_alerts: [] }
      - eval_time: 12m
        alertname: RollfitUpstreamFailing
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: 2 of the upstreams of a answer, but fail their calls
              description: GET /rollfit/status names them. The server's engine may hang, so check its log and restart it.
      - { eval_time: 3m, alertname: RollfitDown, exp_alerts: [] }
      - eval_time: 12m
        alertname: RollfitDown
        exp_alerts:
          - exp_labels: { instance: a, job: rollfit, severity: critical }
            exp_annotations:
              summary: Prometheus cannot scrape a
              description: Check that rollfit is running, and read its log.

  - name: a pause fires at its own gateway's limit, a lost one at once, and both end with the resume
    interval: 1m
    input_series:
      - { series: 'rollfit_paused_seconds{instance="a"}', values: 0+60x6 0 }
      - { series: 'rollfit_long_pause_seconds{instance="a"}', values: 300x7 }
      - { series: 'rollfit_paused_seconds{instance="b"}', values: 0+60x7 }
      - { series: 'rollfit_long_pause_seconds{instance="b"}', values: 900x7 }
      - { series: 'rollfit_upstreams_restarted{instance="a"}', values: 0 1 0 }
    alert_rule_test:
      - { eval_time: 4m, alertname: RollfitLongPause, exp_alerts: [] }
      - eval_time: 6m
        alertname: RollfitLongPause
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: a has been paused for 6m 0s
              description: If the trainer has died, start it again or POST /rollfit/resume. If updates take this long, raise --long-pause.
      - { eval_time: 7m, alertname: RollfitLongPause, exp_alerts: [] }
      - { eval_time: 0m, alertname: RollfitUpstreamRestarted, exp_alerts: [] }
      - eval_time: 1m
        alertname: RollfitUpstreamRestarted
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: A server behind a restarted and lost the trainer's weights
              description: Its turns carry no loss until the trainer has sent it weights and resumed.
      - { eval_time: 2m, alertname: RollfitUpstreamRestarted, exp_alerts: [] }

  - name: a model that stays without a local count fires, and one whose tokenizer is loading does not
    interval: 1m
    input_series:
      - { series: 'rollfit_models{instance="a",model_name="loads",counted_by="server"}', values: 1x9 0x20 }
      - { series: 'rollfit_models{instance="a",model_name="loads",counted_by="local"}', values: 0x9 1x20 }
      - { series: 'rollfit_models{instance="a",model_name="loads",counted_by="nobody"}', values: 1x2 0x27 }
      - { series: 'rollfit_models{instance="a",model_name="remote",counted_by="server"}', values: 1x30 }
      - { series: 'rollfit_models{instance="a",model_name="lost",counted_by="nobody"}', values: 1x30 }
    alert_rule_test:
      - { eval_time: 2m, alertname: RollfitModelUncounted, exp_alerts: [] }
      - eval_time: 6m
        alertname: RollfitModelUncounted
        exp_alerts:
          - exp_labels: { instance: a, model_name: lost, counted_by: nobody, severity: warning }
            exp_annotations:
              summary: a cannot count prompts for lost
              description: Those prompts are not fitted. Give rollfit --tokenizer, or let it reach the server's /tokenize.
      - { eval_time: 9m, alertname: RollfitCountedByServer, exp_alerts: [] }
      - eval_time: 20m
        alertname: RollfitCountedByServer
        exp_alerts:
          - exp_labels: { instance: a, model_name: remote, counted_by: server, severity: info }
            exp_annotations:
              summary: a has the server count prompts for remote
              description: That is slower, and token-in cannot apply. Give rollfit the server's --tokenizer and --chat-template.

  - name: greedy, unpinned or mixed sampling fires; one pin, a low share or a handful of calls does not
    interval: 1m
    input_series:
      - { series: 'rollfit_training_calls_total{model_name="greedy",sampling="greedy",pinned="true"}', values: 0+50x40 }
      - { series: 'rollfit_training_calls_total{model_name="free",sampling="shaped",pinned="false"}', values: 0+50x40 }
      - { series: 'rollfit_training_calls_total{model_name="mixed",sampling="neutral",pinned="false"}', values: 0+50x40 }
      - { series: 'rollfit_training_calls_total{model_name="mixed",sampling="shaped",pinned="true"}', values: 0+50x40 }
      - { series: 'rollfit_training_calls_total{model_name="pinned",sampling="shaped",pinned="true"}', values: 0+50x40 }
      - { series: 'rollfit_training_calls_total{model_name="pinned",sampling="greedy",pinned="false"}', values: 0+2x40 }
      - { series: 'rollfit_training_calls_total{model_name="pinned",sampling="server_default",pinned="false"}', values: 0+2x40 }
      - { series: 'rollfit_training_calls_total{model_name="quiet",sampling="greedy",pinned="false"}', values: 0+0.2x40 }
      - { series: 'rollfit_training_calls_total{model_name="quiet",sampling="server_default",pinned="false"}', values: 0+0.2x40 }
    alert_rule_test:
      - { eval_time: 4m, alertname: RollfitGreedySampling, exp_alerts: [] }
      - eval_time: 35m
        alertname: RollfitGreedySampling
        exp_alerts:
          - exp_labels: { model_name: greedy, severity: warning }
            exp_annotations:
              summary: 100% of the training calls to greedy are greedy
              description: Their groups have equal replies, and teach nothing. Pin a temperature above 0, or mark validation as `val`.
      - eval_time: 35m
        alertname: RollfitUnpinnedSampling
        exp_alerts:
          - exp_labels: { model_name: free, severity: warning }
            exp_annotations:
              summary: 100% of the training calls to free are sampled as the agent or the server likes
              description: The trainer's importance ratios may be wrong. Pin its sampling with --sampling, or as it opens each rollout.
      - eval_time: 35m
        alertname: RollfitMixedSampling
        exp_alerts:
          - exp_labels: { model_name: mixed, severity: warning }
            exp_annotations:
              summary: Training calls to mixed are sampled in 2 ways
              description: A trainer assumes one. Give every rollout the same pin, and send a judge's calls to its own base URL.

  - name: breaks and rendered prompts fire, but not cuts, first turns, a low share or a handful
    interval: 1m
    input_series:
      - { series: 'rollfit_later_turns_total{model_name="sick",prefix="kept"}', values: 0+60x40 }
      - { series: 'rollfit_later_turns_total{model_name="sick",prefix="changed"}', values: 0+40x40 }
      - { series: 'rollfit_later_turns_total{model_name="long",prefix="kept"}', values: 0+10x40 }
      - { series: 'rollfit_later_turns_total{model_name="long",prefix="cut"}', values: 0+70x40 }
      - { series: 'rollfit_later_turns_total{model_name="long",prefix="changed"}', values: 0+20x40 }
      - { series: 'rollfit_later_turns_total{model_name="quiet",prefix="changed"}', values: 0+0.2x40 }
      - { series: 'rollfit_prompts_extended_total{model_name="sick"}', values: 0+20x40 }
      - { series: 'rollfit_prompts_rendered_total{model_name="sick",reason="reply_changed"}', values: 0+50x40 }
      - { series: 'rollfit_prompts_rendered_total{model_name="sick",reason="too_long"}', values: 0+30x40 }
      - { series: 'rollfit_prompts_extended_total{model_name="short"}', values: 0+6x40 }
      - { series: 'rollfit_prompts_rendered_total{model_name="short",reason="first_turn"}', values: 0+90x40 }
      - { series: 'rollfit_prompts_rendered_total{model_name="short",reason="judge"}', values: 0+90x40 }
      - { series: 'rollfit_prompts_rendered_total{model_name="short",reason="no_rollout"}', values: 0+90x40 }
      - { series: 'rollfit_prompts_rendered_total{model_name="short",reason="too_long"}', values: 0+4x40 }
      - { series: 'rollfit_prompts_extended_total{model_name="quiet"}', values: 0+0x40 }
      - { series: 'rollfit_prompts_rendered_total{model_name="quiet",reason="too_long"}', values: 0+0.2x40 }
    alert_rule_test:
      - eval_time: 35m
        alertname: RollfitPrefixBreaks
        exp_alerts:
          - exp_labels: { model_name: sick, severity: info }
            exp_annotations:
              summary: 40% of the later turns of sick do not extend an earlier turn's ids
              description: Each starts a new row, which costs compute. See whether token-in applies, and read the causes in the batch's prefix_breaks.
      - eval_time: 35m
        alertname: RollfitTokenInFallsBack
        exp_alerts:
          - exp_labels: { model_name: sick, severity: warning }
            exp_annotations:
              summary: Token-in renders 80% of the prompts for sick that it should extend
              description: The dashboard's Token-in panel has the reasons, and GET /rollfit/status any obstacle.

  - name: missing rewards fire for their own mode, and zeros until training has any other reward
    interval: 1m
    input_series:
      - { series: 'rollfit_finished_rollouts_total{mode="train",reward="zero"}', values: 0+19x50 }
      - { series: 'rollfit_finished_rollouts_total{mode="train",reward="none"}', values: 0+1x50 }
      - { series: 'rollfit_finished_rollouts_total{mode="train",reward="positive"}', values: 0x50 }
      - { series: 'rollfit_finished_rollouts_total{mode="train",reward="negative"}', values: 0x39 1x10 }
      - { series: 'rollfit_finished_rollouts_total{mode="val",reward="positive"}', values: 0+3x50 }
      - { series: 'rollfit_finished_rollouts_total{mode="val",reward="none"}', values: 0+1x50 }
    alert_rule_test:
      - { eval_time: 8m, alertname: RollfitRewardsMissing, exp_alerts: [] }
      - eval_time: 35m
        alertname: RollfitRewardsMissing
        exp_alerts:
          - exp_labels: { mode: val, severity: warning }
            exp_annotations:
              summary: 25% of the val rollouts finish with no reward
              description: Their agent or their grader is failing. Read the trainer's log.
      - { eval_time: 8m, alertname: RollfitRewardsAllZero, exp_alerts: [] }
      - eval_time: 35m
        alertname: RollfitRewardsAllZero
        exp_alerts:
          - exp_labels: { mode: train, severity: warning }
            exp_annotations:
              summary: Every training reward of the last half hour is 0
              description: Unless turns have rewards of their own, nothing is learnt. Check the grader, or use easier tasks.
      - { eval_time: 45m, alertname: RollfitRewardsAllZero, exp_alerts: [] }
