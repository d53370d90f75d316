{{- if .Values.networkPolicy.enabled -}}
# Ray, NIXL and Baton's links use ephemeral ports, so the release's pods may use any.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "baton.selector" . | nindent 14 }}
{{- $doors := dict
  "ingress" (dict "port" "api" "from" .Values.networkPolicy.apiFrom)
  "head" (dict "port" "dashboard" "from" .Values.networkPolicy.operatorFrom)
}}
{{- range $group, $door := $doors }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" $ }}-{{ $door.port }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $group }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ $door.port }}
      {{- with $door.from }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
