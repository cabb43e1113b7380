"""Reads the features that the `dataset` stage gave to the encoder."""

import polars as pl


def load_training_features(project):
    """Return the rows of the last run's dataset, after the join and before the encoding."""
    joined_directory = project.get_join_directory(project.dataset_directory)
    return pl.read_parquet(joined_directory / "**" / "*.parquet")
