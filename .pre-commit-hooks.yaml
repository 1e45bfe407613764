- id: enginecheck
  name: enginecheck
  description: Fail unless the target engine computes each checkpoint whose weights, config, tokenizer or template changed.
  entry: enginecheck check --changed
  language: python
  files: (?i)(\.(safetensors|gguf|json|jinja|tiktoken|model(\.v[0-9]\w*)?)|(^|/)(vocab|merges)\.txt)$
  types: []
  types_or: [file, symlink]
  require_serial: true

- id: enginecheck-config
  name: enginecheck --config-only
  description: Fail unless the target engine has every feature that each changed config.json of a model needs.
  entry: enginecheck check --changed --config-only
  language: python
  files: (^|/)config\.json$
  require_serial: true
