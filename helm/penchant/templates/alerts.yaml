{{- if .Values.monitoring.alerts.enabled }}
{{- /* The Prometheus Operator names a job after its Service. */}}
{{- $scope := printf "namespace=%q, job=%q" .Release.Namespace (include "penchant.name" .) }}
{{- $file := .Files.Get "files/alerts.yaml" | replace `job="penchant"` $scope | fromYaml }}
{{- $thresholds := .Values.monitoring.alerts.thresholds }}
{{- range $rule := (first $file.groups).rules }}
  {{- if hasKey $thresholds $rule.alert }}
    {{- $_ := set $rule "expr" (regexReplaceAllLiteral `> [0-9.]+\s*$` $rule.expr (print "> " (get $thresholds $rule.alert))) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "penchant.monitoringMetadata" . | nindent 2 }}
spec:
  {{- toYaml $file | nindent 2 }}
{{- end }}
