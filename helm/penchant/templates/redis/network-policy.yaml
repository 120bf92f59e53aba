{{- if and .Values.networkPolicy.enabled (eq (include "penchant.storeKind" .) "trial") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "penchant.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "penchant.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: redis}]
      from:
        {{- range $component := .Values.retraining.enabled | ternary (list "server" "train") (list "server") }}
        - podSelector:
            matchLabels:
              {{- include "penchant.selector" (list $ $component) | nindent 14 }}
        {{- end }}
{{- end }}
