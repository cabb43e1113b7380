"""Trains one candidate model, from the start or from the previous run's weights."""
