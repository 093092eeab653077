"""Operating-system utilities: signals, process trees, listening sockets, and the event log shown on the console."""
