"""The data, networks and training loop of `train_drafter.py`."""
