"""The parts of `train_drafter.py`."""
