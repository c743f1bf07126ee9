{{- $name := include "tokenyard.name" . -}}
{{- range $component := list "operator" "gateway" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tokenyard.metadata" (list $ $component) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-{{ $component }}
  labels:
    {{- include "tokenyard.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ $component }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ $component }}, namespace: {{ $.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "tokenyard.metadata" (list $ $component) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $component }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ $component }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-gateway
  labels:
    {{- include "tokenyard.labels" . | nindent 4 }}
rules:
  - apiGroups: [tokenyard.dev]
    resources: [models, gpupools, adapters, modelroutes]
    verbs: [list, watch]
  # Nodes, for the GPU faults on the dashboard.
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-operator
  labels:
    {{- include "tokenyard.labels" . | nindent 4 }}
rules:
  - apiGroups: [tokenyard.dev]
    resources: [models, gpupools, adapters, kvcaches, modelroutes]
    verbs: [list, watch]
  - apiGroups: [tokenyard.dev]
    resources: [models/status, adapters/status, kvcaches/status, modelroutes/status]
    verbs: [update]
  # Some clusters ask for these before an object may name one of ours as its owner.
  - {apiGroups: [tokenyard.dev], resources: [models/finalizers, kvcaches/finalizers], verbs: [update]}
  # admission.yaml narrows every write below to tokenyard's own objects, labels and annotations.
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: &own [list, watch, create, patch, delete]
  # For the pods whose GPUs Models share.
  - {apiGroups: [apps], resources: [replicasets], verbs: *own}
  - {apiGroups: [""], resources: [services], verbs: *own}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: *own}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: *own}
  # patch marks the pod that a scale-down removes, or gives a host its Models. delete replaces a faulty one.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
  # For a GPUPool's deviceClassName.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [create, patch]}
  # To read a source's facts: from the Hub with this token, and otherwise through a Job.
  - {apiGroups: [""], resources: [secrets], resourceNames: [hf-token], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, create, delete]}
  # An Adapter's claim is mounted only if it exists, and access modes decide where pods may run.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch]}
  # For the GPUs that a pool's nodes have, for quarantine, and to free one for a large pod.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  # For who gets GPUs when a pool is full.
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  # For a download's progress and a crash's cause.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # The same clusters ask for delete before an object's owners may change.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [tokenyard-engine-key]
    verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tokenyard.metadata" (list . "operator") | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [tokenyard-operator]
    verbs: [get, update]
  # The records of served names. admission.yaml narrows the writes to those.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create, patch]}
---
# A Tenant grants access to every model, so only those in the release's namespace count.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tokenyard.metadata" (list . "gateway") | nindent 2 }}
rules:
  - {apiGroups: [tokenyard.dev], resources: [tenants], verbs: [list, watch]}
  # The records of served names.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
---
# Whoever may view or edit a namespace's Deployments may do the same with its Models, but not Tenants.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels:
    {{- include "tokenyard.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [tokenyard.dev]
    resources: [models, models/scale, adapters, kvcaches, modelroutes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-edit
  labels:
    {{- include "tokenyard.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [tokenyard.dev]
    resources: [models, models/scale, adapters, kvcaches, modelroutes]
    verbs: [create, update, patch, delete, deletecollection]
