"""The YAML file, as frozen models."""
