{{/*
Serve restarts every replica when an argument changes. So a fixed count goes in `deployments`,
where a change only adds or removes replicas, and the arguments ask for one.
*/}}
{{- define "baton.serveConfig" -}}
{{- $device := include "baton.device" . }}
{{- $args := deepCopy .Values.baton }}
{{- $_ := set $args "model" .Values.model }}
{{- $_ = set $args "device" $device }}
{{- $_ = set $args "host" "0.0.0.0" }}
{{- $_ = set $args "port" .Values.ingress.port }}
{{- $_ = set $args "ingress_resource" "baton-ingress" }}
{{- if not (include "baton.hasApiKey" .) }}
  {{- $_ = set $args "allow_no_api_key" true }}
{{- end }}
{{- $deployments := list (dict "name" "ingress" "num_replicas" .Values.ingress.replicas) }}
{{- range $role := list "prefill" "decode" }}
  {{- $own := get $.Values $role }}
  {{- $_ = set $args $role $own.replicas }}
  {{- if $own.replicas }}
    {{- $unit := eq $device "cuda" | ternary "gpus" "cpus" }}
    {{- $_ = set $args (printf "%s_%s" $role $unit) (get $own $unit) }}
    {{- $_ = set $args (printf "%s_resource" $role) (printf "baton-%s" $role) }}
    {{- if gt (int $own.tensorParallel) 1 }}
      {{- $_ = set $args (printf "%s_tensor_parallel" $role) $own.tensorParallel }}
    {{- end }}
    {{- if gt (int $own.maxReplicas) (int $own.replicas) }}
      {{- $_ = set $args (printf "max_%s" $role) $own.maxReplicas }}
    {{- else if not $args.adaptive_roles }}
      {{- $_ = set $args $role 1 }}
      {{- $deployments = append $deployments (dict "name" $role "num_replicas" $own.replicas) }}
    {{- end }}
  {{- end }}
{{- end -}}
# Each ingress listens for itself.
proxy_location: Disabled
applications:
  - name: baton
    import_path: cluster.app:build
    route_prefix: /
    # Under upgrade.strategy None, KubeRay gives this config to the old pods, where it must not be
    # built. It is here under any strategy, because adding or removing it restarts every replica.
    runtime_env:
      env_vars: {BATON_EXPECTED_CLUSTER_SPEC: {{ include "baton.clusterHash" . }}}
    args: {{- toYaml $args | nindent 6 }}
    deployments: {{- toYaml $deployments | nindent 6 }}
{{- end }}
