{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "baton.name" . | quote }}
  labels:
    {{- merge (include "baton.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
      app.kubernetes.io/component: ingress
  podMetricsEndpoints:
    - port: api
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
{{- end }}
