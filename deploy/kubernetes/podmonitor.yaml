# For clusters with the Prometheus Operator. The job names are the ones that the alerts use.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: rollfit
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rollfit
  podMetricsEndpoints:
    - port: rollfit
      interval: 15s
      relabelings:
        - { action: replace, targetLabel: job, replacement: rollfit }
    - port: vllm
      interval: 15s
      relabelings:
        - { action: replace, targetLabel: job, replacement: vllm }
