"""The engine loop on the leader rank: it admits requests, schedules steps and reports their tokens."""
