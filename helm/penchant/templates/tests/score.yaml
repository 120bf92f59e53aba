apiVersion: v1
kind: Pod
metadata:
  {{- include "penchant.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "penchant.podBasics" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: score
      image: {{ include "penchant.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python, -c, {{ .Files.Get "files/score_each_model.py" | quote }}]
      args: [{{ include "penchant.url" . | quote }}]
      env: {{ include "penchant.apiKeysEnv" . | fromYamlArray | toJson }}
      resources:
        limits: {cpu: 250m, memory: 128Mi}
      securityContext: {{ toJson .Values.securityContext }}
