"""Scoring: of a file, in Python, over HTTP, and through an ONNX export."""
