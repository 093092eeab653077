"""What users touch: configuration, the command line, the Serve app and its API."""
