{{- if ne (include "penchant.storeKind" .) "external" }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "penchant.metadata" (list . "store") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.store.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.store.persistence.size }}}
{{- end }}
