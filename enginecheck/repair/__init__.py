"""From refusal to fix: rewrites, distillation and checkpoint writers."""
