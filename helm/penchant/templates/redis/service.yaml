{{- if eq (include "penchant.storeKind" .) "trial" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "penchant.metadata" (list . "redis") | nindent 2 }}
spec:
  ports:
    - {name: redis, port: 6379, targetPort: redis}
  selector:
    {{- include "penchant.selector" (list . "redis") | nindent 4 }}
{{- end }}
