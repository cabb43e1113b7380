"""The papers' studies, and the search for settings."""
