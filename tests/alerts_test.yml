rule_files: [../docs/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'safe_sampler_canary_failing{instance="broken"}', values: 0 1x60}
      - {series: 'safe_sampler_canary_failing{instance="recovered"}', values: 1x5 0x55}
      - {series: 'safe_sampler_retries_total{instance="dying", outcome="healed"}', values: 0+1x60}
      - {series: 'safe_sampler_retries_total{instance="burst", outcome="healed"}', values: 0x35 90x25}
      - {series: 'safe_sampler_retries_total{instance="abused", outcome="failed"}', values: 0+99x60}
      - {series: 'safe_sampler_retries_total{instance="abused", outcome="inherited"}', values: 0+99x60}
    alert_rule_test:
      - alertname: SafeSamplerCanaryFailing
        eval_time: 45m
        exp_alerts:
          - exp_labels: {instance: broken, severity: page}
            exp_annotations: {summary: broken gives unusable output for ordinary prompts}
      - alertname: SafeSamplerHealingOften
        eval_time: 45m
        exp_alerts:
          - exp_labels: {instance: dying, outcome: healed, severity: page}
            exp_annotations: {summary: "dying keeps having one-off faults, as a dying GPU does"}

  - interval: 1m
    input_series:
      - {series: 'safe_sampler_errors_total{instance="few", error="invalid_logits"}', values: 0x30 14x30}
      - {series: 'vllm:request_success_total{instance="few"}', values: 0+10x60}
      - {series: 'safe_sampler_errors_total{instance="busy", error="invalid_output"}', values: 0x30 14x30}
      - {series: 'vllm:request_success_total{instance="busy"}', values: 0+9999x60}
      - {series: 'safe_sampler_errors_total{instance="strict", error="no_allowed_token"}', values: 0+9x60}
      - {series: 'vllm:request_success_total{instance="strict"}', values: 0+10x60}
      - {series: 'safe_sampler_repairs_total{instance="damaged"}', values: 0+5x60}
      - {series: 'safe_sampler_repairs_total{instance="once"}', values: 0x38 90x22}
      - {series: 'safe_sampler_weight_findings{instance="damaged"}', values: 0 2x60}
      - {series: 'safe_sampler_weight_findings{instance="cured"}', values: 2x40 0x20}
    alert_rule_test:
      - alertname: SafeSamplerErrorRatio
        eval_time: 45m
        exp_alerts:
          - exp_labels: {instance: few, severity: ticket}
            exp_annotations: {summary: "On few, the model fails over 0.1% of requests"}
      - alertname: SafeSamplerLastingRepairs
        eval_time: 45m
        exp_alerts:
          - exp_labels: {instance: damaged, severity: ticket}
            exp_annotations: {summary: damaged keeps banning tokens whose logits are NaN}
      - alertname: SafeSamplerWeightFindings
        eval_time: 45m
        exp_alerts:
          - exp_labels: {instance: damaged, severity: ticket}
            exp_annotations: {summary: "damaged has weights that are not finite, which its log names"}

  - interval: 1m
    input_series:
      - {series: 'safe_sampler_audits_total{instance="wrong", outcome="mismatch"}', values: 0x80 1x20}
      - {series: 'safe_sampler_audits_total{instance="long ago", outcome="mismatch"}', values: 0x9 1x91}
      - {series: 'safe_sampler_audits_total{instance="busy", outcome="skipped"}', values: 0+9x100}
    alert_rule_test:
      - alertname: SafeSamplerAuditMismatch
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: wrong, outcome: mismatch, severity: ticket}
            exp_annotations: {summary: wrong served output that a clean replay does not confirm}
