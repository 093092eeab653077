"""MoE routing and experts."""
