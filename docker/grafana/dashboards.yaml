apiVersion: 1
providers:
  - name: penchant
    type: file
    options: {path: /etc/dashboards}
