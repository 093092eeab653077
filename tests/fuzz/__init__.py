"""Fuzz targets, one module each: `seeds()` gives good inputs, and `run(data)` raises only if it has found a fault."""

TARGETS = (
    "headers",
    "model_keys",
    "folders",
    "manifests",
    "listings",
    "vocabularies",
    "commands",
    "requests",
    "replies",
)
