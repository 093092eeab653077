"""The drafting algorithms, which propose tokens for the target model to verify."""
