"""The KV cache: its tensors on the device, and its page allocation and prefix caching on the host."""
