{{- include "baton.check" . -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  serveConfigV2: |
    {{- include "baton.serveConfig" . | nindent 4 }}
  # Otherwise KubeRay polls the head for a Serve proxy.
  excludeHeadPodFromServeSvc: true
  upgradeStrategy:
    type: {{ .Values.upgrade.strategy }}
  rayClusterDeletionDelaySeconds: {{ int .Values.upgrade.overlapSeconds }}
  rayClusterConfig:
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
      redisPassword: {{- include "baton.fromSecret" $.Values.secrets.redisPassword | nindent 8 }}
      {{- end }}
    {{- end }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        {{- include "baton.rayStartParams" . | nindent 8 }}
      template:
        {{- include "baton.pod" (dict "root" . "group" "head" "resources" .Values.head.resources) | nindent 8 }}
    workerGroupSpecs:
      - {{ include "baton.ingressGroup" . | indent 8 | trim }}
      {{- if .Values.prefill.shareDecodePods }}
      - {{ include "baton.workerGroup" (dict "root" . "group" "decode" "roles" (list "prefill" "decode")) | indent 8 | trim }}
      {{- else }}
      {{- /* A role with no workers keeps its group, so that giving it some needs no new cluster. */}}
      {{- range $role := list "prefill" "decode" }}
      - {{ include "baton.workerGroup" (dict "root" $ "group" $role "roles" (list $role)) | indent 8 | trim }}
      {{- end }}
      {{- end }}
