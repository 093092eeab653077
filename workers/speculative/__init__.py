"""Speculative decoding on the leader: choosing draft lengths, requesting drafts and verifying them."""
