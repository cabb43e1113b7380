"""What training produces: bundles, their scorer, and training runs."""
