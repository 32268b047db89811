apiVersion: 1
providers:
  - name: rollfit
    type: file
    options:
      path: /etc/grafana/dashboards
