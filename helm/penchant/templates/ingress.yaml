{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $bodyBytes := get .Values.settings "max-body-bytes" | default 4194304 | int64 | toString }}
{{- $defaults := dict "nginx.ingress.kubernetes.io/proxy-body-size" $bodyBytes }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "penchant.metadata" (list . "server") | nindent 2 }}
  annotations: {{ mergeOverwrite $defaults $ingress.annotations | toJson }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: [{{ quote $ingress.host }}]}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- range $ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "penchant.name" $ }}, port: {name: http}}
          {{- end }}
{{- end }}
