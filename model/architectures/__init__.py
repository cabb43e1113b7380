"""One model per file. Each is built from (fields, settings) and maps a Batch to (B,) logits."""
