"""A low-latency all-reduce between the GPUs of one machine."""
