"""DeepSeek-V4's latent attention."""
