"""The operations, one in each folder.

A folder has its types and signatures in `interface.py`, and their definition in `reference.py`. `cpu.py` and `cuda.py`
call the sources in `csrc/`, and `check.py` compares a backend with the reference.
"""
