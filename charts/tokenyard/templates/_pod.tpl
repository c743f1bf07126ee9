{{/* What the operator's and the gateway's pods have in common. Each takes (list $ COMPONENT). */}}

{{- define "tokenyard.podSpec" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
{{- $claim := ($values.files).claim -}}
serviceAccountName: {{ include "tokenyard.name" $root }}-{{ last . }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- if $claim }}
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "tokenyard.selector" . | nindent 8 }}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- with $claim }}
  - {name: files, persistentVolumeClaim: {claimName: {{ quote . }}}}
  {{- end }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "tokenyard.podLabels" -}}
{{ merge (include "tokenyard.selector" . | fromYaml) (get (first .).Values (last .)).podLabels | toYaml }}
{{- end }}

{{/* Ends inside `env`, so that the caller can add to it. */}}
{{- define "tokenyard.container" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
image: {{ include "tokenyard.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources: {{ toJson $values.resources }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if ($values.files).claim }}
  - {name: files, mountPath: /files}
  {{- end }}
startupProbe:
  httpGet: {path: /healthz, port: admin}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /readyz, port: admin}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: admin}
  periodSeconds: 10
  timeoutSeconds: 5
env:
  {{- if not $root.Values.hubLookup }}
  - {name: HF_HUB_OFFLINE, value: "1"}
  {{- end }}
  {{- range $values.extraEnv }}
  - {{ toJson . }}
  {{- end }}
  - name: TOKENYARD_ENGINE_ROOT_KEY
    valueFrom:
      secretKeyRef: {name: {{ include "tokenyard.rootKeySecret" $root | quote }}, key: root-key}
{{- end }}
