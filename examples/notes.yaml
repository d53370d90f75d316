# From this folder: serve run notes.yaml
# They are two applications, so that a change to one does not restart the other.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: baton
    import_path: cluster.app:build
    route_prefix: null
    args: {model: HuggingFaceTB/SmolLM2-135M-Instruct, device: cpu, prefill: 0, decode_cpus: 1}
  - name: notes
    import_path: answer_from_notes:build
    route_prefix: /notes
    args: {baton: baton}
