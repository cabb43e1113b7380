"""Validation: profiles the logs, checks the profiles, and decides what to quarantine."""
