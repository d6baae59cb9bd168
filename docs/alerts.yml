# Prometheus alert rules. docs/operations.md says what to do about each.
groups:
  # No client can cause these.
  - name: vllm-safe-sampler-pages
    rules:
      - alert: SafeSamplerCanaryFailing
        expr: safe_sampler_canary_failing > 0
        for: 1m
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.instance }} gives unusable output for ordinary prompts"

      - alert: SafeSamplerHealingOften
        # One burst leaves the window before `for` has passed.
        expr: increase(safe_sampler_retries_total{outcome="healed"}[15m]) >= 3
        for: 30m
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.instance }} keeps having one-off faults, as a dying GPU does"

  # These can wait for office hours, and a client with a bad prompt or adapter can cause all but
  # the last.
  - name: vllm-safe-sampler-tickets
    rules:
      - alert: SafeSamplerErrorRatio
        # vLLM's counter has every request that finished, failed ones too.
        expr: >-
          sum by (instance, model_name) (
            increase(safe_sampler_errors_total{error=~"invalid_logits|invalid_output"}[30m]))
          > 0.001 * sum by (instance, model_name) (increase(vllm:request_success_total[30m]))
        for: 5m
        labels:
          severity: ticket
        annotations:
          summary: "On {{ $labels.instance }}, the model fails over 0.1% of requests"

      - alert: SafeSamplerLastingRepairs
        expr: increase(safe_sampler_repairs_total[10m]) > 0
        for: 15m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} keeps banning tokens whose logits are NaN"

      - alert: SafeSamplerWeightFindings
        expr: safe_sampler_weight_findings > 0
        for: 5m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} has weights that are not finite, which its log names"

      - alert: SafeSamplerAuditMismatch
        # Only a sample is audited, so one mismatch stands for many wrong answers.
        expr: increase(safe_sampler_audits_total{outcome="mismatch"}[1h]) > 0
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} served output that a clean replay does not confirm"
