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
          description: Calls are refused while that lasts. The gateway's log has the cause and the remedy.

      - alert: RollfitLongPause
        expr: rollfit_paused_seconds >= rollfit_long_pause_seconds
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has been paused for {{ $value | humanizeDuration }}"
          description: If the trainer has died, start it again or POST /rollfit/resume. If updates take this long, raise --long-pause.

      - alert: RollfitUpstreamRestarted
        expr: rollfit_upstreams_restarted > 0
        labels:
          severity: warning
        annotations:
          summary: "A server behind {{ $labels.instance }} restarted and lost the trainer's weights"
          description: Its turns carry no loss until the trainer has sent it weights and resumed.

      - alert: RollfitModelUncounted
        expr: rollfit_models{counted_by="nobody"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot count prompts for {{ $labels.model_name }}"
          description: Those prompts are not fitted. Give rollfit --tokenizer, or let it reach the server's /tokenize.

      # The server also counts while a tokenizer is being downloaded.
      - alert: RollfitCountedByServer
        expr: rollfit_models{counted_by="server"} > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has the server count prompts for {{ $labels.model_name }}"
          description: That is slower, and token-in cannot apply. Give rollfit the server's --tokenizer and --chat-template.

      # Five minutes lets vLLM restart or load a model.
      - alert: RollfitUpstreamLost
        expr: rollfit_upstreams{state="down"} > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $value }} of its upstreams"
          description: GET /rollfit/status names them. Check vLLM's log.

      - alert: RollfitUpstreamFailing
        expr: rollfit_upstreams_failing > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} of the upstreams of {{ $labels.instance }} answer, but fail their calls"
          description: GET /rollfit/status names them. The server's engine may hang, so check its log and restart it.

      # A gateway that is down exports none of the metrics above.
      - alert: RollfitDown
        expr: up{job="rollfit"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}
          description: Check that rollfit is running, and read its log.

      # The rest concern training. They look back half an hour, since a step's calls come in a burst.
      - alert: RollfitGreedySampling
        expr: |
          sum by (model_name) (increase(rollfit_training_calls_total{sampling="greedy"}[30m]))
            / sum by (model_name) (increase(rollfit_training_calls_total[30m])) > 0.05
          and sum by (model_name) (increase(rollfit_training_calls_total{sampling="greedy"}[30m])) >= 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the training calls to {{ $labels.model_name }} are greedy"
          description: Their groups have equal replies, and teach nothing. Pin a temperature above 0, or mark validation as `val`.

      - alert: RollfitUnpinnedSampling
        expr: |
          sum by (model_name) (increase(rollfit_training_calls_total{pinned="false", sampling=~"shaped|server_default"}[30m]))
            / sum by (model_name) (increase(rollfit_training_calls_total[30m])) > 0.05
          and sum by (model_name) (increase(rollfit_training_calls_total{pinned="false", sampling=~"shaped|server_default"}[30m])) >= 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the training calls to {{ $labels.model_name }} are sampled as the agent or the server likes"
          description: The trainer's importance ratios may be wrong. Pin its sampling with --sampling, or as it opens each rollout.

      - alert: RollfitMixedSampling
        expr: |
          count by (model_name) (
            sum by (model_name, sampling) (increase(rollfit_training_calls_total[30m]))
              / on (model_name) group_left sum by (model_name) (increase(rollfit_training_calls_total[30m])) > 0.05
            and sum by (model_name, sampling) (increase(rollfit_training_calls_total[30m])) >= 10
          ) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Training calls to {{ $labels.model_name }} are sampled in {{ $value }} ways
          description: A trainer assumes one. Give every rollout the same pin, and send a judge's calls to its own base URL.

      # A cut breaks a prefix by design, so only the other breaks count.
      - alert: RollfitPrefixBreaks
        expr: |
          sum by (model_name) (increase(rollfit_later_turns_total{prefix="changed"}[30m]))
            / sum by (model_name) (increase(rollfit_later_turns_total[30m])) > 0.25
          and sum by (model_name) (increase(rollfit_later_turns_total{prefix="changed"}[30m])) >= 10
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "{{ $value | humanizePercentage }} of the later turns of {{ $labels.model_name }} do not extend an earlier turn's ids"
          description: Each starts a new row, which costs compute. See whether token-in applies, and read the causes in the batch's prefix_breaks.

      # The reasons that are left out are those of prompts with nothing to extend.
      - alert: RollfitTokenInFallsBack
        expr: |
          sum by (model_name) (increase(rollfit_prompts_rendered_total{reason!~"first_turn|no_rollout|judge"}[30m])) / (
            sum by (model_name) (increase(rollfit_prompts_rendered_total{reason!~"first_turn|no_rollout|judge"}[30m]))
            + sum by (model_name) (increase(rollfit_prompts_extended_total[30m]))
          ) > 0.5
          and sum by (model_name) (increase(rollfit_prompts_rendered_total{reason!~"first_turn|no_rollout|judge"}[30m])) >= 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Token-in renders {{ $value | humanizePercentage }} of the prompts for {{ $labels.model_name }} that it should extend
          description: The dashboard's Token-in panel has the reasons, and GET /rollfit/status any obstacle.

      - alert: RollfitTokensWasted
        expr: |
          sum by (model_name) (increase(rollfit_wasted_tokens_total[30m]))
            / sum by (model_name) (increase(rollfit_wasted_tokens_total[30m]) + increase(rollfit_reply_tokens_sum[30m])) > 0.05
          and sum by (model_name) (increase(rollfit_notes_total{note="rerun"}[30m])) >= 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Aborts waste {{ $value | humanizePercentage }} of the tokens of {{ $labels.model_name }}, which favours short replies"
          description: Start vLLM with --middleware rollfit.middleware.Middleware, so that aborted replies go on.

      - alert: RollfitRewardsMissing
        expr: |
          sum by (mode) (increase(rollfit_finished_rollouts_total{reward="none"}[30m]))
            / sum by (mode) (increase(rollfit_finished_rollouts_total[30m])) > 0.1
          and sum by (mode) (increase(rollfit_finished_rollouts_total{reward="none"}[30m])) >= 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the {{ $labels.mode }} rollouts finish with no reward"
          description: Their agent or their grader is failing. Read the trainer's log.

      - alert: RollfitRewardsAllZero
        expr: |
          sum by (mode) (increase(rollfit_finished_rollouts_total{mode="train", reward="zero"}[30m])) >= 100
          and sum by (mode) (increase(rollfit_finished_rollouts_total{reward=~"positive|negative"}[30m])) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Every training reward of the last half hour is 0
          description: Unless turns have rewards of their own, nothing is learnt. Check the grader, or use easier tasks.
