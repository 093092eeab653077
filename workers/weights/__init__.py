"""Describes a model's weights from its header, loads one rank's shards of them, and shares them between processes."""
