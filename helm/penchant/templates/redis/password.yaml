{{- if and (eq (include "penchant.storeKind" .) "trial") (not .Values.store.existingSecret) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "penchant.metadata" (list . "redis") | nindent 2 }}
data:
  {{- include "penchant.lastingData" (list . (include "penchant.storeSecret" .) (list "password")) | trim | nindent 2 }}
{{- end }}
