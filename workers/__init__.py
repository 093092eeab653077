"""The worker processes that own the devices, and the inference engine that runs in them."""
