{{- /* RBAC cannot limit a right to some objects or fields. These policies do, for the operator. */ -}}

{{- /* Takes (list $ SUFFIX), and ends inside `spec`. */ -}}
{{- define "tokenyard.operatorPolicy" -}}
{{- $root := first . -}}
{{- $account := printf "%s-operator" (include "tokenyard.name" $root) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $account }}-{{ last . }}
  labels:
    {{- include "tokenyard.labels" $root | nindent 4 }}
spec:
  policyName: {{ $account }}-{{ last . }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $account }}-{{ last . }}
  labels:
    {{- include "tokenyard.labels" $root | nindent 4 }}
spec:
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == "system:serviceaccount:{{ $root.Release.Namespace }}:{{ $account }}"
{{- end }}

{{- /* Takes (list FIELD CONDITION): CEL for "only keys that meet CONDITION changed in metadata.FIELD". */ -}}
{{- define "tokenyard.changesOnly" -}}
{{- $before := printf "oldObject.metadata.?%s.orValue({})" (first .) -}}
{{- $after := printf "object.metadata.?%s.orValue({})" (first .) -}}
{{ $before }}.all(key, {{ last . }} || key in {{ $after }}) && {{ $after }}.all(key, {{ last . }} || {{ $before }}[?key] == {{ $after }}[?key])
{{- end }}

{{ include "tokenyard.operatorPolicy" (list . "pods") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [pods]}
  validations:
    - message: tokenyard's operator may change only the deletion cost of an engine pod or the Models of a host pod, or delete one
      expression: >-
        ['tokenyard.dev/model', 'tokenyard.dev/host'].exists(key, key in oldObject.metadata.?labels.orValue({}))
        && (request.operation == 'DELETE' || object.spec == oldObject.spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && {{ include "tokenyard.changesOnly" (list "annotations" "key in ['controller.kubernetes.io/pod-deletion-cost', 'tokenyard.dev/host-config']") }})

{{ include "tokenyard.operatorPolicy" (list . "nodes") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  validations:
    - message: tokenyard's operator may change only a node's quarantine label, its reservation label and tokenyard.dev annotations
      expression: >-
        object.?spec == oldObject.?spec
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && {{ include "tokenyard.changesOnly" (list "labels" "key in ['tokenyard.dev/quarantined', 'tokenyard.dev/reserved-for-gpus']") }}
        && {{ include "tokenyard.changesOnly" (list "annotations" "key.startsWith('tokenyard.dev/')") }}

{{ include "tokenyard.operatorPolicy" (list . "owned") }}
  matchConstraints:
    resourceRules:
      - apiGroups: ["", apps, batch, networking.k8s.io, policy, resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [replicasets, deployments, statefulsets, daemonsets, jobs, services, networkpolicies, poddisruptionbudgets, resourceclaimtemplates]
  validations:
    - message: tokenyard's operator may write only what a Model or a KVCache owns, or has left behind
      expression: >-
        [request.operation == 'CREATE' ? object : oldObject].all(it,
        it.metadata.?ownerReferences.orValue([]).exists(owner, owner.apiVersion.startsWith('tokenyard.dev/'))
        || it.metadata.?labels.orValue({})[?'app.kubernetes.io/managed-by'].orValue('') == 'tokenyard')

{{ include "tokenyard.operatorPolicy" (list . "names") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [configmaps]}
  validations:
    - message: tokenyard's operator may write no ConfigMap but the record of a served name
      expression: >-
        [request.operation == 'CREATE' ? object : oldObject].all(it,
        'tokenyard.dev/name-record' in it.metadata.?labels.orValue({}))
