{{/* Short enough for "-redis" and the hash that a StatefulSet adds to its pods' labels. */}}
{{- define "penchant.name" -}}
{{- $usual := contains .Chart.Name .Release.Name | ternary .Release.Name (print .Release.Name "-" .Chart.Name) -}}
{{- .Values.fullnameOverride | default $usual | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{/* The next three take (list $ COMPONENT). */}}
{{- define "penchant.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "penchant.labels" -}}
{{ include "penchant.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "penchant.metadata" -}}
{{- $name := include "penchant.name" (first .) -}}
name: {{ eq (last .) "server" | ternary $name (print $name "-" (last .)) }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "penchant.labels" . | nindent 2 }}
{{- end }}

{{- define "penchant.monitoringMetadata" -}}
{{ include "penchant.metadata" (list . "monitoring") }}
  {{- with .Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "penchant.cpuImage" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "penchant.image" -}}
{{ include "penchant.cpuImage" . }}{{ if .Values.gpu.enabled }}-gpu{{ end }}
{{- end }}

{{- define "penchant.url" -}}
http://{{ include "penchant.name" . }}:{{ .Values.service.port }}
{{- end }}

{{/* trial, sqlite or external. */}}
{{- define "penchant.storeKind" -}}
{{- if not .Values.store.url }}trial{{ else if hasPrefix "sqlite:" .Values.store.url }}sqlite{{ else }}external{{ end -}}
{{- end }}

{{- define "penchant.isDemo" -}}
{{- if not (or .Values.models.url .Values.models.volume .Values.models.initContainer) }}true{{ end -}}
{{- end }}

{{- define "penchant.models" -}}
{{ .Values.models.url | default "/models" | trimSuffix "/" }}
{{- end }}

{{- define "penchant.keysSecret" -}}
{{ .Values.auth.existingSecret | default (print (include "penchant.name" .) "-keys") }}
{{- end }}

{{- define "penchant.storeSecret" -}}
{{ .Values.store.existingSecret | default (print (include "penchant.name" .) "-redis") }}
{{- end }}

{{/* A Secret's data: what the cluster holds, and random text for what it lacks. Takes (list $ NAME KEYS). */}}
{{- define "penchant.lastingData" -}}
{{- $held := (lookup "v1" "Secret" (first .).Release.Namespace (index . 1)).data | default dict -}}
{{- range last . }}
{{ . }}: {{ get $held . | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
{{- end }}

{{- define "penchant.apiKeysEnv" -}}
{{- if not .Values.auth.allowAnonymous -}}
- name: PENCHANT_API_KEYS
  valueFrom:
    secretKeyRef: {name: {{ include "penchant.keysSecret" . | quote }}, key: api-keys}
{{- end }}
{{- end }}

{{/* What all pods share. With service links, a Service named penchant would set PENCHANT_PORT. */}}
{{- define "penchant.podBasics" -}}
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{ toJson .Values.podSecurityContext }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}
