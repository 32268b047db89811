global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rollfit
    static_configs:
      - targets: ["rollfit:8100"]
  - job_name: vllm
    static_configs:
      - targets: ["vllm:8000"]
