"""The worker processes: a shard of the target model, the draft worker, and the Ray actors that host them."""
