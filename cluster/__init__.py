"""The serving layer: the command line, the Ray Serve application, the HTTP API and the supervisor of the workers."""
