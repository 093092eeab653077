"""Stand-ins for what surrounds a server: a GPU driver, a network, a second node and a model hub."""
