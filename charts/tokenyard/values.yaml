image:
  # Required. Build it from the Dockerfile and push it: no image is published.
  repository: ""
  # Empty: the chart's appVersion.
  tag: ""
  # sha256:..., which takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent

# The Dockerfile's target vllm-ray, with its tag. Only Models that span nodes on Ray need it.
rayImage: ""

# For example [{name: registry-login}]. Engine pods look for the same names in their own namespace.
imagePullSecrets: []

# Listen on IPv6, as a cluster must whose pods' first address is IPv6. Applies to engines too.
ipv6: false

# The operator reads models' sizes from the Hugging Face Hub. Turn it off where the Hub cannot be
# reached, and a Job in each Model's namespace reads them instead.
hubLookup: true

crds:
  # They are upgraded with the release, and kept when it is uninstalled.
  # If false, apply crds/ yourself.
  install: true

engineRootKey:
  # A Secret with at least 32 random characters under `root-key`. Empty: one is generated.
  existingSecret: ""

redis:
  # Gateways share limits, usage and load through Redis. For one of your own, give its URL, or a
  # Secret that holds it under `url`. The chart then runs none.
  url: ""
  existingSecret: ""
  bundled:
    enabled: true
    image: redis:8.8.0
    # A Secret with letters and digits under `password`. Empty: one is generated.
    passwordSecret: ""
    # Empty: the cluster's default, or no volume if it has none. "-": no volume.
    storageClass: ""
    storageSize: 8Gi
    resources:
      requests: {cpu: 50m, memory: 64Mi}
    podAnnotations: {}
    podLabels: {}
    affinity: {}
    # Empty: the gateway's.
    nodeSelector: {}
    tolerations: []
    priorityClassName: ""

operator:
  # One leads, and the others stand by.
  replicas: 2
  # The most that all engines' GPUs together may be rated for. 0: no limit.
  powerBudgetWatts: 0
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

gateway:
  # One process is one gateway and uses one core. Capacity grows by replicas.
  replicas: 2
  autoscaling:
    # A HorizontalPodAutoscaler takes the place of `replicas`. It needs metrics-server.
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    # For each gateway, of the 1000m that it can use.
    targetCPU: 600m
  auth:
    # A Secret with comma-separated keys under `api-key`. Empty: one key is generated.
    existingSecret: ""
    # A Secret with the key of the dashboard and the usage export under `admin-key`. Empty: one is generated.
    adminExistingSecret: ""
    # Serve without any key.
    allowAnonymous: false
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  # Empty strings leave the gateway's own defaults, which docs/cli.md gives. Write sizes as 8MiB and
  # times as 30s. A Model's policy and targets come first, and only its own targets steer scaling.
  policy: ""
  slo: {ttft: "", tpot: ""}
  maxBodySize: ""
  timeouts: {connect: "", firstToken: "", idle: "", wake: "", keepAlive: "", flexWait: ""}
  # Sites whose pages may call from a browser, such as https://app.example.com.
  corsOrigins: []
  # Issuers whose tokens count as Tenants' keys, as in a token's `iss`, and the `aud` that they must have.
  oidc: {issuers: [], audience: tokenyard}
  # Where batches and their files are kept. Without `url` or `claim`, there are no batches.
  files:
    # s3://BUCKET/PATH or gs://BUCKET/PATH.
    url: ""
    # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID. Empty: the pod's own identity.
    existingSecret: ""
    # A ReadWriteMany PersistentVolumeClaim, in place of a bucket.
    claim: ""
    # What one tenant may keep. Empty: 10GiB.
    limit: ""
  drain:
    # How long a stopping gateway keeps accepting, while Services catch up.
    delaySeconds: 5
    # How long it then waits for open streams. The pod's grace period covers both.
    timeoutSeconds: 300
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

ingress:
  enabled: false
  host: ""
  className: ""
  # A Secret with the host's certificate. Empty: plain HTTP.
  tlsSecret: ""
  # Streams need long timeouts and no buffering, and long prompts large bodies: see docs/production.md.
  annotations: {}

httpRoute:
  enabled: false
  # For example [{name: public, namespace: gateways}].
  parentRefs: []
  hostnames: []
  # For a whole answer. 0s is none; empty leaves the implementation's, which may cut streams short.
  timeout: 0s
  annotations: {}

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call the endpoint. Empty: any.
  clients: []
  # Those that may reach the admin ports and engines, besides the release's own pods.
  admins:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Existing namespaces whose engine pods only the release, `admins` and each other may reach.
  modelNamespaces: []

monitoring:
  # For the ServiceMonitor and the PrometheusRule: kube-prometheus-stack selects by {release: NAME}.
  labels: {}
  serviceMonitor:
    enabled: false
    interval: 15s
  alerts:
    enabled: false
    # The names of alerts to leave out.
    disabled: []
  dashboard:
    # A ConfigMap, which Grafana's sidecar finds by these labels.
    enabled: false
    labels: {grafana_dashboard: "1"}

tracing:
  # An OTLP receiver for the gateway's traces, such as http://otel-collector.monitoring:4318.
  endpoint: ""

agent:
  # Watches every node's GPUs: see docs/gpu-faults.md. It runs as root, privileged.
  enabled: false
  # An existing namespace for it alone, so that the release's can enforce `restricted` Pod Security.
  namespace: ""
  # quarantine, or report to change nothing.
  response: quarantine
  # The most of a pool's nodes that may be quarantined at once.
  quarantineShare: 0.25
  # /dev/kmsg, a log file on the node, or empty for none.
  kernelLog: /dev/kmsg
  nvml: true
  # This node's own dcgm-exporter, such as http://$(NODE_IP):9400/metrics.
  dcgmUrl: ""
  # The kubelet's record of which pod holds which GPU is here. Empty: not read.
  devicePluginPath: /var/lib/kubelet/device-plugins
  # Where NVIDIA's runtime is not the default one, name it, so that NVML is mounted.
  runtimeClassName: ""
  resources:
    requests: {cpu: 10m, memory: 96Mi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: [{operator: Exists, effect: NoSchedule}]
  affinity: {}
  priorityClassName: ""

drills:
  # Lets `tokenyard drill` inject faults: see docs/drills.md. It turns the agent on.
  enabled: false
