"""Derives labels and outcomes by joining events, such as clicks, to the impressions before them."""
