{{- /* Only a count of pods works: a RayCluster has no scale, from which to reckon any other form. */}}
{{- if .Values.podDisruptionBudget.enabled }}
{{- range $group, $pods := .Values.podDisruptionBudget.minAvailable }}
{{- if $pods }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "baton.name" $ }}-{{ $group }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ int $pods }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $group }}
{{- end }}
{{- end }}
{{- end }}
