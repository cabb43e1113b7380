"""The archive of raw files, their readers, and the typed partitions that ingest writes."""
