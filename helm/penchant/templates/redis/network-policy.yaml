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
        - podSelector:
            matchLabels:
              {{- include "penchant.selector" (list . "server") | nindent 14 }}
{{- end }}
