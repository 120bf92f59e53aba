apiVersion: v1
kind: Service
metadata:
  {{- include "penchant.metadata" (list . "server") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
  selector:
    {{- include "penchant.selector" (list . "server") | nindent 4 }}
