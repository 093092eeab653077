"""The ways that models write tool calls. Each is both read and enforced."""
