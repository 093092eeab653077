"""Everything between a conversation and token ids, in both directions. It knows nothing of HTTP or the engine."""
