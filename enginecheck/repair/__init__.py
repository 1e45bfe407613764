"""From refusal to fix: rewrites and distillation."""
