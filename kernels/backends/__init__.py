"""The backends, each of which combines all operations for one kind of device."""
