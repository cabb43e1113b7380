"""The promotion gate and its inputs, rollback, and pruning."""
