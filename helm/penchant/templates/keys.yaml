{{- if not (or .Values.auth.existingSecret .Values.auth.allowAnonymous) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "penchant.metadata" (list . "keys") | nindent 2 }}
data:
  {{- include "penchant.lastingData" (list . (include "penchant.keysSecret" .) (list "api-keys" "scoring-keys")) | trim | nindent 2 }}
{{- end }}
