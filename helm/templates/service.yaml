{{- /*
KubeRay's own Service selects every worker pod. This one selects the ingress pods alone, and during
an upgrade those of both clusters that are ready.
*/ -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "baton.selector" . | nindent 4 }}
    app.kubernetes.io/component: ingress
    {{- if and (eq .Values.upgrade.strategy "None") (include "baton.hasApiKey" .) }}
    # Pods from before there was a key would stay, and serve anyone.
    baton/api-key: required
    {{- end }}
  ports:
    - name: http
      port: {{ int .Values.service.port }}
      targetPort: api
