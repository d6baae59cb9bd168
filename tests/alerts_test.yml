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
            exp_annotations: {summary: broken gives NaN or infinite logits for ordinary prompts}
      - alertname: SafeSamplerHealingOften
        eval_time: 45m
        exp_alerts:
          - exp_labels: {instance: dying, outcome: healed, severity: page}
            exp_annotations: {summary: "dying keeps having one-off faults, as a dying GPU does"}
