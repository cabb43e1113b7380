"""`fibinet init`: presets, schema inference, and the files of a new project."""
