{{- if .Values.retraining.enabled }}
{{- $job := .Values.retraining }}
{{- $component := list . "train" }}
{{- $from := printf "--from=%s/%s" (include "penchant.models" .) $job.model }}
{{- $keep := gt (int $job.keepVersions) 0 | ternary (list (printf "--keep-versions=%d" (int $job.keepVersions))) list }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "penchant.metadata" $component | nindent 2 }}
spec:
  schedule: {{ quote $job.schedule }}
  timeZone: {{ quote $job.timeZone }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      podFailurePolicy:
        rules:
          {{- /* A drained node uses up no attempt. Bad input and a held version would only happen again. */}}
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          - action: FailJob
            onExitCodes: {containerName: train, operator: In, values: [2, 3]}
      activeDeadlineSeconds: {{ int $job.deadlineSeconds }}
      template:
        metadata:
          labels: {{ merge (include "penchant.labels" $component | fromYaml) $job.podLabels | toJson }}
          annotations: {{ toJson $job.podAnnotations }}
        spec:
          {{- include "penchant.podBasics" . | nindent 10 }}
          restartPolicy: Never
          {{- with $job.serviceAccountName | default .Values.serviceAccountName }}
          serviceAccountName: {{ quote . }}
          {{- end }}
          nodeSelector: {{ toJson $job.nodeSelector }}
          tolerations: {{ toJson $job.tolerations }}
          containers:
            - name: train
              image: {{ print (include "penchant.cpuImage" .) "-train" | quote }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              command: {{ list "sh" "-c" (.Files.Get "files/retrain.sh") "retrain" | toJson }}
              args: {{ concat (list $from) $keep $job.args | toJson }}
              workingDir: /tmp
              env:
                {{- include "penchant.environment" . | trim | nindent 16 }}
              {{- with $job.existingSecret | default .Values.models.existingSecret }}
              envFrom:
                - secretRef: {name: {{ quote . }}}
              {{- end }}
              terminationMessagePolicy: FallbackToLogsOnError
              resources: {{ toJson $job.resources }}
              securityContext: {{ toJson .Values.securityContext }}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                {{- if .Values.models.volume }}
                - {name: models, mountPath: /models, subPath: {{ quote .Values.models.subPath }}}
                {{- end }}
                {{- if .Values.store.tlsSecret }}
                - {name: tls, mountPath: /tls, readOnly: true}
                {{- end }}
          volumes:
            - {name: tmp, emptyDir: {}}
            {{- range $kind, $source := .Values.models.volume }}
            - {{ dict "name" "models" $kind (omit $source "readOnly") | toJson }}
            {{- end }}
            {{- with .Values.store.tlsSecret }}
            - name: tls
              secret: {secretName: {{ quote . }}}
            {{- end }}
{{- end }}
