"""One module for each stage of `dvc.yaml`, and the commands that run stages."""
