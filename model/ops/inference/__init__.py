"""CPU implementations for inference only. "Frozen" classes copy the weights, so cannot train."""
