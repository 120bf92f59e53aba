{{/* Combinations that would lose, split or expose data, or quietly do something else than was asked. */}}
{{- define "penchant.checks" -}}
{{- $store := include "penchant.storeKind" . -}}
{{- $models := .Values.models -}}

{{- if eq $store "sqlite" -}}
  {{- if or .Values.autoscaling.enabled (gt (int .Values.replicaCount) 1) -}}
    {{- fail "SQLite is a file of one pod, so several replicas would split users' histories. Set replicaCount=1 with autoscaling off, or use Redis." -}}
  {{- end -}}
  {{- if not (regexMatch `^sqlite:////data/\w[\w.-]*$` .Values.store.url) -}}
    {{- fail "SQLite would lose its data with the pod anywhere but on the claim at /data. Set store.url=sqlite:////data/penchant.db" -}}
  {{- end -}}
{{- end -}}
{{- if and (contains "@" .Values.store.url) (not (regexMatch `^[a-z+]+://[^:@]*:@[^@]*$` .Values.store.url)) -}}
  {{- fail "A password in store.url would show in the Deployment. Put it in the Secret that store.existingSecret names, and write a user as USER:@HOST." -}}
{{- end -}}

{{- if and $models.volume $models.initContainer (not (or (hasKey $models.volume "emptyDir") (hasKey $models.volume "ephemeral"))) -}}
  {{- fail "models.initContainer would overwrite files in models.volume that other pods are serving. Keep one of the two, or make the volume an emptyDir or ephemeral one." -}}
{{- end -}}
{{- if and $models.url (or $models.volume $models.initContainer) -}}
  {{- fail "models.url would leave models.volume or models.initContainer unread. Keep one." -}}
{{- end -}}
{{- if .Values.retraining.enabled -}}
  {{- if not (or $models.url (pick $models.volume "persistentVolumeClaim" "nfs" "csi" "azureFile" "cephfs" "glusterfs")) -}}
    {{- fail "Retraining must publish where the servers look. Set models.url, or a models.volume that pods on different nodes share and can write to." -}}
  {{- end -}}
  {{- if eq $store "sqlite" -}}
    {{- fail "Retraining cannot read SQLite, which is a file of the server's pod. Use Redis." -}}
  {{- end -}}
{{- end -}}
{{- if include "penchant.isDemo" . -}}
  {{- if and (eq $store "external") (not $models.demo) -}}
    {{- fail "No models are named, so the demo shop's would answer your traffic. Set models.url, models.volume or models.initContainer, or models.demo=true to mean it." -}}
  {{- end -}}
  {{- if hasKey .Values.settings "namespace" -}}
    {{- fail "The demo shop always stores events in the namespace demo. Remove settings.namespace, or name your models." -}}
  {{- end -}}
{{- else if $models.demo -}}
  {{- fail "models.demo and your own models are both set. Keep one." -}}
{{- end -}}

{{- if and .Values.auth.allowAnonymous .Values.auth.existingSecret -}}
  {{- fail "auth.allowAnonymous would leave the keys in auth.existingSecret unused. Keep one." -}}
{{- end -}}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) -}}
  {{- fail "An Ingress without a host would take these paths from every site. Set ingress.host." -}}
{{- end -}}
{{- if and .Values.autoscaling.enabled (gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas)) -}}
  {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas. Raise the latter." -}}
{{- end -}}
{{- if and (not .Values.gpu.enabled) (eq (get .Values.settings "device") "cuda") -}}
  {{- fail "settings.device=cuda needs a card and the GPU image. Set gpu.enabled=true instead." -}}
{{- end -}}
{{- range .Values.extraEnv -}}
  {{- if hasPrefix "PENCHANT_" .name -}}
    {{- fail (printf "extraEnv sets %s behind the chart's checks. Use settings, store or auth." .name) -}}
  {{- end -}}
{{- end -}}
{{- end }}
