"""The model registry: versions, the events that select the champion, and their storage."""
