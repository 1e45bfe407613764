- id: enginecheck
  name: enginecheck
  description: Fail unless the target engine computes each changed checkpoint.
  entry: enginecheck check
  language: python
  files: \.(safetensors|gguf|safetensors\.index\.json)$
  require_serial: true

- id: enginecheck-config
  name: enginecheck --config-only
  description: Fail unless the target engine has every feature that each changed config.json needs.
  entry: enginecheck check --config-only
  language: python
  files: (^|/)config\.json$
  require_serial: true
