{{- if .Values.loadTest.enabled }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "penchant.metadata" (list . "load") | nindent 2 }}
  annotations:
    {{- /* A test hook, so that no install or upgrade sends load unasked. */}}
    helm.sh/hook: test
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "penchant.labels" (list . "load") | nindent 8 }}
    spec:
      {{- include "penchant.podBasics" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: locust
          image: {{ print (include "penchant.cpuImage" .) "-load" | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ concat (list "load" (include "penchant.url" .)) .Values.loadTest.args | toJson }}
          env: {{ include "penchant.apiKeysEnv" . | fromYamlArray | toJson }}
          resources: {{ toJson .Values.loadTest.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
{{- end }}
