{{- if .Values.grafanaDashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" (include "baton.name" .) | quote }}
  labels:
    {{- merge (include "baton.labels" . | fromYaml) .Values.grafanaDashboard.labels | toYaml | nindent 4 }}
data:
  baton.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
