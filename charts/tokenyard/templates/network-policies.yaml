{{- /* They limit who may call in. Where the API server, the hub and Redis are, only the user knows. */ -}}
{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy -}}
{{- $release := dict "app.kubernetes.io/name" "tokenyard" "app.kubernetes.io/instance" .Release.Name -}}
{{- $ours := dict
  "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace))
  "podSelector" (dict "matchLabels" $release) -}}
{{- $trusted := prepend $policy.admins $ours -}}
{{- range $component := list "gateway" "operator" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tokenyard.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tokenyard.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: admin}]
      from: {{ toJson $trusted }}
    {{- if eq $component "gateway" }}
    - ports: [{port: http}]
      {{- with $policy.clients }}
      from: {{ prepend . $ours | toJson }}
      {{- end }}
    {{- end }}
{{- end }}

{{- range $policy.modelNamespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenyard.name" $ }}-engines
  namespace: {{ quote . }}
  labels:
    {{- include "tokenyard.labels" $ | nindent 4 }}
spec:
  podSelector: &engines
    matchExpressions:
      - {key: tokenyard.dev/model, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $trusted }}
    # Prefill pods hand KV to decode pods, on ports of the engine's choosing.
    - from: [{podSelector: *engines}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenyard.name" $ }}-hosts
  namespace: {{ quote . }}
  labels:
    {{- include "tokenyard.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: tokenyard.dev/host, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $trusted }}
{{- end }}
{{- end }}
