"""Detects inputs that carry the label. `init` and `validate` use the same tests."""
