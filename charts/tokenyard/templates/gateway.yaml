{{- $component := list . "gateway" -}}
{{- $gateway := .Values.gateway -}}
{{- $files := $gateway.files | default dict -}}
{{- if and $files.url $files.claim }}
{{- fail "gateway.files.url and gateway.files.claim exclude each other" }}
{{- end }}
{{- $annotations := deepCopy $gateway.podAnnotations -}}
{{- with include "tokenyard.redisDigest" . }}
{{- $_ := set $annotations "tokenyard.dev/redis-digest" . -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenyard.metadata" $component | nindent 2 }}
spec:
  {{- if not $gateway.autoscaling.enabled }}
  replicas: {{ $gateway.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "tokenyard.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tokenyard.podLabels" $component | nindent 8 }}
      annotations: {{ toJson $annotations }}
    spec:
      {{- include "tokenyard.podSpec" $component | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $gateway.drain.delaySeconds $gateway.drain.timeoutSeconds 30 }}
      containers:
        - name: gateway
          args:
            - gateway
            - --kubernetes
            - --log-format=json
            - "--host={{ ternary "::" "0.0.0.0" .Values.ipv6 }}"
            - --port=8080
            - --admin-port=9090
            - --drain-delay={{ $gateway.drain.delaySeconds }}s
            - --drain-timeout={{ $gateway.drain.timeoutSeconds }}s
            {{- if $gateway.auth.allowAnonymous }}
            - --allow-anonymous
            {{- end }}
            {{- range ($gateway.oidc).issuers }}
            - {{ printf "--oidc-issuer=%s" . | quote }}
            {{- end }}
            {{- if ($gateway.oidc).issuers }}
            - {{ printf "--oidc-audience=%s" ($gateway.oidc.audience | default "tokenyard") | quote }}
            {{- end }}
            {{- range $gateway.corsOrigins }}
            - {{ printf "--cors-origin=%s" . | quote }}
            {{- end }}
            {{- range $flag, $value := dict
              "policy" $gateway.policy
              "slo-ttft" $gateway.slo.ttft
              "slo-tpot" $gateway.slo.tpot
              "max-body-size" $gateway.maxBodySize
              "files" ($files.claim | empty | ternary $files.url "/files")
              "files-limit" $files.limit
              "connect-timeout" $gateway.timeouts.connect
              "first-token-timeout" $gateway.timeouts.firstToken
              "keep-alive" $gateway.timeouts.keepAlive
              "wake-timeout" $gateway.timeouts.wake
              "flex-wait" $gateway.timeouts.flexWait
              "idle-timeout" $gateway.timeouts.idle }}
            {{- if $value }}
            - {{ printf "--%s=%s" $flag $value | quote }}
            {{- end }}
            {{- end }}
          {{- with $files.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9090}
          {{- include "tokenyard.container" $component | nindent 10 }}
            - name: TOKENYARD_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "tokenyard.adminKeySecret" . | quote }}, key: admin-key}
            - name: TOKENYARD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            {{- with .Values.tracing.endpoint }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
            {{- end }}
            {{- if not $gateway.auth.allowAnonymous }}
            - name: TOKENYARD_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "tokenyard.apiKeySecret" . | quote }}, key: api-key}
            {{- end }}
            {{- if include "tokenyard.bundlesRedis" . }}
            {{- include "tokenyard.redisPasswordVariable" . | nindent 12 }}
            - name: TOKENYARD_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@{{ include "tokenyard.name" . }}-redis:6379
            {{- else if include "tokenyard.hasRedis" . }}
            - name: TOKENYARD_REDIS_URL
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.redis.existingSecret | default (printf "%s-redis" (include "tokenyard.name" .)) | quote }}
                  key: url
            {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenyard.metadata" $component | nindent 2 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  {{- if or (include "tokenyard.hasRedis" .) (eq $gateway.service.type "LoadBalancer") }}
  sessionAffinity: None
  {{- else }}
  # Without Redis, only the gateway that routed a conversation knows which pod has it cached.
  sessionAffinity: ClientIP
  {{- end }}
  selector:
    {{- include "tokenyard.selector" $component | nindent 4 }}
  ports:
    - {name: http, port: {{ $gateway.service.port }}, targetPort: http}
