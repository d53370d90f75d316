{{/*
KubeRay never passes a change of these counts to a running cluster. So they only give the first
pods, and Ray's autoscaler then keeps as many as Serve's replicas need.
*/}}
{{- define "baton.groupCounts" -}}
replicas: {{ . }}
minReplicas: 0
maxReplicas: 4096
{{- end }}

{{- define "baton.rayStartParams" -}}
# Baton keeps nothing there, and Ray's default is 30% of the pod's memory.
object-store-memory: "268435456"
{{- end }}

{{- define "baton.ingressGroup" -}}
groupName: ingress
{{ include "baton.groupCounts" (int .Values.ingress.replicas) }}
rayStartParams: {{- include "baton.rayStartParams" . | nindent 2 }}
resources: {CPU: "0", GPU: "0", baton-ingress: "1"}
template:
  {{- include "baton.pod" (dict "root" . "group" "ingress" "resources" .Values.ingress.resources) | nindent 2 }}
{{- end }}

{{/* The pods of `group`, each with workersPerPod workers of each of `roles`. */}}
{{- define "baton.workerGroup" -}}
{{- $values := .root.Values }}
{{- $ray := dict }}
{{- $pods := 0 }}
{{- $ranks := 0 }}
{{- $cpus := 0.0 }}
{{- $largestShare := 0.0 }}
{{- range $role := .roles }}
  {{- $own := get $values $role }}
  {{- $_ := set $ray (printf "baton-%s" $role) (int $own.workersPerPod | toString) }}
  {{- $pods = max $pods (divf $own.replicas $own.workersPerPod | ceil) }}
  {{- $ranks = add $ranks (mul $own.workersPerPod $own.tensorParallel) }}
  {{- $cpus = addf $cpus (mulf $own.cpus $own.workersPerPod $own.tensorParallel) }}
  {{- $largestShare = maxf $largestShare $own.gpus }}
{{- end }}

{{- $needs := dict "requests" (dict "cpu" (mulf $cpus 1000 | ceil | int | printf "%dm")) "limits" dict }}
{{- $gpus := 0 }}
{{- if $largestShare }}
  {{- /* No rank spans two GPUs, so the sum of the shares could be too few. */}}
  {{- $gpus = divf $ranks (divf 1 $largestShare | floor) | ceil | int }}
  {{- $_ := set $needs.limits $values.gpuResource $gpus }}
{{- end }}
{{- with $values.rdma.resource }}
  {{- $_ := set $needs.limits . $values.rdma.devicesPerPod }}
{{- end }}
{{- $_ := set $ray "CPU" (ceil $cpus | int | toString) }}
{{- $_ = set $ray "GPU" (toString $gpus) }}
{{- $resources := mergeOverwrite $needs (deepCopy (get $values .group).resources) -}}

groupName: {{ .group }}
{{ include "baton.groupCounts" $pods }}
rayStartParams: {{- include "baton.rayStartParams" . | nindent 2 }}
resources: {{- toYaml $ray | nindent 2 }}
template:
  {{- include "baton.pod" (dict "root" .root "group" .group "resources" $resources "gpus" $gpus) | nindent 2 }}
{{- end }}
