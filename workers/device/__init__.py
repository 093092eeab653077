"""The resources of one worker process: its device, its pinned and shared host memory, and its heartbeat."""
