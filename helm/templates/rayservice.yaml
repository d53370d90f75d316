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
    {{- include "baton.cluster" . | replace "__CLUSTER_HASH__" (include "baton.clusterHash" .) | nindent 4 }}
