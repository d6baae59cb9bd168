# Prometheus alert rules. docs/operations.md says what to do about each.
# Errors, `empty` faults and `inherited` retries have no rule: a client can cause them at will.
groups:
  - name: vllm-safe-sampler
    rules:
      - alert: SafeSamplerCanaryFailing
        expr: safe_sampler_canary_failing > 0
        for: 1m
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.instance }} gives NaN or infinite logits for ordinary prompts"

      - alert: SafeSamplerHealingOften
        # One burst leaves the window before `for` has passed.
        expr: increase(safe_sampler_retries_total{outcome="healed"}[15m]) >= 3
        for: 30m
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.instance }} keeps having one-off faults, as a dying GPU does"
