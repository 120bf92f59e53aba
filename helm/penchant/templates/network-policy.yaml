{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "penchant.metadata" (list . "server") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "penchant.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector: {}
        {{- range .Values.networkPolicy.from }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
