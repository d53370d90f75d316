{{/* The RayCluster's spec, with a placeholder where its pods are told its hash. */}}
{{- define "baton.cluster" -}}
rayVersion: {{ quote .Values.image.rayVersion }}
authOptions:
  mode: token
  {{- with .Values.secrets.rayToken.name }}
  secretName: {{ quote . }}
  {{- end }}
{{- with .Values.head.redisAddress }}
gcsFaultToleranceOptions:
  redisAddress: {{ quote . }}
  {{- if $.Values.secrets.redisPassword.name }}
  redisPassword: {{- include "baton.fromSecret" $.Values.secrets.redisPassword | nindent 4 }}
  {{- end }}
{{- end }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  securityContext: {{- toYaml .Values.securityContext | nindent 4 }}
headGroupSpec:
  rayStartParams:
    num-cpus: "0"
    num-gpus: "0"
    {{- include "baton.rayStartParams" . | nindent 4 }}
  template:
    {{- include "baton.pod" (dict "root" . "group" "head" "resources" .Values.head.resources) | nindent 4 }}
workerGroupSpecs:
  - {{ include "baton.ingressGroup" . | indent 4 | trim }}
  {{- if .Values.prefill.shareDecodePods }}
  - {{ include "baton.workerGroup" (dict "root" . "group" "decode" "roles" (list "prefill" "decode")) | indent 4 | trim }}
  {{- else }}
  {{- /* A role with no workers keeps its group, so that giving it some needs no new cluster. */}}
  {{- range $role := list "prefill" "decode" }}
  - {{ include "baton.workerGroup" (dict "root" $ "group" $role "roles" (list $role)) | indent 4 | trim }}
  {{- end }}
  {{- end }}
{{- end }}

{{/*
Changes whenever the pods must be replaced. KubeRay's own hash leaves out tolerations, so each pod
carries this one. Counts are left out, as they are by KubeRay.
*/}}
{{- define "baton.clusterHash" -}}
{{- $spec := include "baton.cluster" . | fromYaml }}
{{- range $spec.workerGroupSpecs }}{{ $_ := unset . "replicas" }}{{ end }}
{{- toJson $spec | sha256sum | trunc 16 | printf "sha256-%s" -}}
{{- end }}
