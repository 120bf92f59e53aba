{{/* The server's settings. As variables, they also reach `penchant ingest` and `dump`. */}}
{{- define "penchant.environment" -}}
{{- $store := include "penchant.storeKind" . -}}
{{- $settings := dict
  "host" "0.0.0.0"
  "port" 8000
  "models" (include "penchant.models" .)
  "store" (.Values.store.url | default (printf "redis://%s-redis:6379" (include "penchant.name" .)))
  "device" (.Values.gpu.enabled | ternary "cuda" "cpu")
  "allow-anonymous" .Values.auth.allowAnonymous
-}}
{{- if include "penchant.isDemo" . }}{{ $_ := set $settings "namespace" "demo" }}{{ end }}
{{- range $flag, $value := mergeOverwrite $settings .Values.settings }}
{{- /* toJson, because Helm would print a million as 1e+06. */}}
- name: PENCHANT_{{ $flag | upper | replace "-" "_" }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- if or (eq $store "trial") .Values.store.existingSecret }}
{{- $secret := include "penchant.storeSecret" . | quote }}
- name: PENCHANT_STORE_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: password}
- name: PENCHANT_SENTINEL_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ $secret }}, key: sentinel-password, optional: true}
{{- end }}
{{- range .Values.extraEnv }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "penchant.serverKeysEnv" -}}
{{- if not .Values.auth.allowAnonymous }}
{{ include "penchant.apiKeysEnv" . }}
- name: PENCHANT_SCORING_KEYS
  valueFrom:
    secretKeyRef: {name: {{ include "penchant.keysSecret" . | quote }}, key: scoring-keys, optional: true}
{{- end }}
{{- end }}
