"""Builds and validates the llguidance grammars for structured output. The engine enforces them."""
