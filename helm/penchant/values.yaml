# With these defaults the chart is a trial: the demo shop, a Redis of its own, and generated keys.
# For real traffic set `models` and `store.url`.

image:
  repository: penchant
  # Default: the chart's appVersion. The other images add -gpu, -train and -load to it.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

replicaCount: 2

# Requests default to these limits. The server sizes its threads by the CPU limit.
resources:
  limits: {cpu: 1, memory: 1Gi}

gpu:
  enabled: false
  # In place of `resources`.
  resources:
    limits: {cpu: 2, memory: 6Gi, nvidia.com/gpu: 1}
  # Added to `tolerations`.
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  runtimeClassName: ""

models:
  # A bucket, as s3://bucket/prefix.
  url: ""
  # A Secret of AWS_ACCESS_KEY_ID and the like, unless `serviceAccountName` grants access.
  existingSecret: ""
  # Or any volume that holds NAME/VERSION/, such as {persistentVolumeClaim: {claimName: models}}.
  volume: {}
  subPath: ""
  # Or a container that copies them into /models as each pod starts: {image, command, args, env, ...}.
  initContainer: {}
  # With none of these, the demo shop is served. Beside an external Redis, that needs this too.
  demo: false

store:
  # Empty: one Redis in the chart, for trials.
  # External: redis://, redis+sentinel:// or redis+cluster://, with rediss for TLS, and no password.
  # One replica and no Redis: sqlite:////data/penchant.db
  url: ""
  # A Secret with `password`, and optionally `sentinel-password`. Default: none, or a generated one for trials.
  existingSecret: ""
  # A Secret that is mounted at /tls, for a URL that ends in ?ssl_ca_certs=/tls/ca.crt
  tlsSecret: ""
  # The claim under the chart's Redis or SQLite. `helm uninstall` leaves it.
  persistence:
    size: 8Gi
    storageClass: ""

# The chart's own Redis.
redis:
  image: redis:7.4
  # Past this it refuses writes. Keep it at half the memory limit, which a rewrite of its log may need.
  maxmemory: 512mb
  resources:
    requests: {cpu: 100m}
    limits: {memory: 1Gi}

auth:
  # A Secret with `api-keys`, and optionally `scoring-keys`, each with commas. Default: one of each is generated.
  existingSecret: ""
  # No keys: whoever reaches the Service may read, write and delete histories.
  allowAnonymous: false

# Flags of `penchant serve`, such as {workers: 2, when-store-down: degrade, split: "dien=90,rtcn=10"}.
# The retraining gets them too, so that it agrees on clicks, attribution-minutes, goal-days and pin.
settings:
  # A pod's grace period follows from these two.
  shutdown-delay: 5
  shutdown-timeout: 15
  # Google's load balancer keeps idle connections for 600 s, and answers 502 if the server closes one first.
  keep-alive: 620

# How long loading and warming the models may take before the pod is restarted.
startupSeconds: 300

service:
  type: ClusterIP
  port: 8000
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilization: 60
  extraMetrics: []

ingress:
  enabled: false
  className: ""
  # The chart adds ingress-nginx's proxy-body-size, equal to the server's own limit, unless it is set here.
  annotations: {}
  host: ""
  tlsSecret: ""
  # Not /, because /metrics needs no key.
  paths: [/v1, /v2]

networkPolicy:
  enabled: false
  # Who may call, besides the pods of this namespace. Include the ingress controller and Prometheus.
  from: []

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor:
    enabled: false
    interval: 15s
  alerts:
    enabled: false
    # In place of those in files/alerts.yaml, such as {PenchantSlow: 0.05}.
    thresholds: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
  # For all three, such as the `release` label that your Prometheus selects by.
  labels: {}

# A CronJob that dumps the store, goes on from the serving version, and publishes what passes the gate.
retraining:
  enabled: false
  # Its name. Publish the first version yourself.
  model: dien
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  deadlineSeconds: 21600
  # Older versions and checkpoints are removed, unless they are pinned or serving. 0 keeps all.
  keepVersions: 14
  # Further flags of `penchant train`.
  args: []
  resources:
    # Room for the dump, and for the serving version and the new one.
    requests: {ephemeral-storage: 10Gi}
    limits: {cpu: 2, memory: 4Gi}
  # Either can grant what the servers should lack: writing to the bucket. Default: the servers'.
  existingSecret: ""
  serviceAccountName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []

# A Job that `helm test` runs after its scoring check.
loadTest:
  enabled: false
  # Flags of `penchant load`.
  args: [--seconds=60, --rate=50, --p99=250]
  resources:
    limits: {cpu: 1, memory: 512Mi}

# For the server's pods.
serviceAccountName: ""
priorityClassName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
# Replicas are spread over each of these where they can be.
spreadOver: [topology.kubernetes.io/zone, kubernetes.io/hostname]
extraEnv: []
# For models.initContainer to mount, such as its credentials.
extraVolumes: []

# For every pod. They meet the `restricted` Pod Security level.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
