"""The step loop: scheduling, paging and running batches."""
