"""Implements `tandem doctor`, which checks this machine and suggests a remedy for each problem."""
