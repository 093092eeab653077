"""The actors and what runs in them."""
