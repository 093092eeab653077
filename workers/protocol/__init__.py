"""The messages that the front end, the leader, the other ranks and the drafter exchange."""
