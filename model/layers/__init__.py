"""The modules that architectures are built from. They hold the weights, and call `ops`."""
