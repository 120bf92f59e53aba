{{- if .Values.monitoring.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "penchant.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "penchant.selector" (list . "server") | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ .Values.monitoring.serviceMonitor.interval }}}
{{- end }}
