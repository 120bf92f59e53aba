{{- include "penchant.checks" . -}}
{{- $server := list . "server" -}}
{{- $sqlite := eq (include "penchant.storeKind" .) "sqlite" -}}
{{- $demo := include "penchant.isDemo" . -}}
{{- $mounted := or .Values.models.volume .Values.models.initContainer -}}
{{- $gpu := .Values.gpu -}}
{{- $fewest := .Values.autoscaling.enabled | ternary .Values.autoscaling.minReplicas .Values.replicaCount | int -}}
{{- $scratch := dict "name" "tmp" "mountPath" "/tmp" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "penchant.metadata" $server | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  strategy:
    {{- if $sqlite }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 25%
      {{- /* With no spare card, a new pod can start only after an old one has gone. */}}
      maxUnavailable: {{ and $gpu.enabled (gt $fewest 1) | ternary 1 0 }}
    {{- end }}
  selector:
    matchLabels:
      {{- include "penchant.selector" $server | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "penchant.labels" $server | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "penchant.podBasics" . | nindent 6 }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- if and $gpu.enabled $gpu.runtimeClassName }}
      runtimeClassName: {{ quote $gpu.runtimeClassName }}
      {{- end }}
      {{- /* The server drains by itself on SIGTERM, so it needs no preStop hook. */}}
      terminationGracePeriodSeconds: {{ addf (get .Values.settings "shutdown-delay") (get .Values.settings "shutdown-timeout") 10 | ceil | int }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ concat .Values.tolerations ($gpu.enabled | ternary $gpu.tolerations list) | default list | toJson }}
      {{- with .Values.spreadOver }}
      topologySpreadConstraints:
        {{- range . }}
        - topologyKey: {{ quote . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "penchant.selector" $server | nindent 14 }}
        {{- end }}
      {{- end }}
      {{- with .Values.models.initContainer }}
      {{- $usual := dict "name" "fetch-models" "resources" (.resources | default $.Values.resources) "securityContext" $.Values.securityContext }}
      {{- $mounts := concat (list (dict "name" "models" "mountPath" "/models") $scratch) (.volumeMounts | default list) }}
      initContainers:
        - {{ set (mergeOverwrite (deepCopy $usual) .) "volumeMounts" $mounts | toJson }}
      {{- end }}
      containers:
        - name: penchant
          image: {{ include "penchant.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [{{ if $demo }}demo{{ else }}serve{{ end }}]
          env:
            {{- print (include "penchant.environment" .) (include "penchant.serverKeysEnv" .) | trim | nindent 12 }}
          {{- with .Values.models.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: {{ int .Values.startupSeconds }}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          resources: {{ $gpu.enabled | ternary $gpu.resources .Values.resources | toJson }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {{ toJson $scratch }}
            {{- if $mounted }}
            - {name: models, mountPath: /models, subPath: {{ quote .Values.models.subPath }}, readOnly: true}
            {{- end }}
            {{- if $sqlite }}
            - {name: store, mountPath: /data}
            {{- end }}
            {{- if .Values.store.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $mounted }}
        - {{ set (.Values.models.volume | default (dict "emptyDir" dict) | deepCopy) "name" "models" | toJson }}
        {{- end }}
        {{- if $sqlite }}
        - name: store
          persistentVolumeClaim: {claimName: {{ include "penchant.name" . }}-store}
        {{- end }}
        {{- with .Values.store.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
