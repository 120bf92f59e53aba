{{- if eq (include "penchant.storeKind" .) "trial" }}
{{- $redis := list . "redis" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "penchant.metadata" $redis | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "penchant.name" . }}-redis
  selector:
    matchLabels:
      {{- include "penchant.selector" $redis | nindent 6 }}
  template:
    metadata:
      {{- /* No version label, so that upgrading Penchant does not restart its store. */}}
      labels:
        {{- include "penchant.selector" $redis | nindent 8 }}
    spec:
      {{- include "penchant.podBasics" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server]
          args: [
            --dir, /data,
            --requirepass, $(REDISCLI_AUTH),
            --appendonly, "yes",
            --appendfsync, always,
            --maxmemory, {{ quote .Values.redis.maxmemory }},
            --maxmemory-policy, noeviction]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: {{ include "penchant.storeSecret" . | quote }}, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli -p 6379 ping | grep -q PONG]
            periodSeconds: 5
            timeoutSeconds: 3
          resources: {{ toJson .Values.redis.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: store, mountPath: /data}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: {{ include "penchant.name" . }}-store}
{{- end }}
