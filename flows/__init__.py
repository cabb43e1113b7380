"""Prefect flows that run the stages of `dvc.yaml`, and the services that run those flows."""
