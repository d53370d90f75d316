apiVersion: v1
kind: Pod
metadata:
  name: {{ include "baton.name" . }}-test
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "baton.podBasics" . | nindent 2 }}
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- /* Where the ingress may run, and has already pulled the image. */}}
  {{- with pick .Values.ingress "nodeSelector" "tolerations" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: test
      {{- include "baton.image" . | nindent 6 }}
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
      resources:
        requests: {cpu: 100m}
        limits: {memory: 128Mi}
      env:
        - name: BATON_URL
          value: http://{{ include "baton.name" . }}:{{ int .Values.service.port }}
        {{- if .Values.secrets.apiKey.name }}
        - name: BATON_API_KEY
          {{- include "baton.fromSecret" .Values.secrets.apiKey | nindent 10 }}
        {{- end }}
      command:
        - python
        - -uc
        - |
          {{- .Files.Get "files/completion.py" | nindent 10 }}
