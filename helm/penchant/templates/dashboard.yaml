{{- if .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "penchant.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  penchant.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
