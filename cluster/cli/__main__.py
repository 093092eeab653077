"""Runs the `tandem` command as `python -m tandem.cluster.cli`."""

import sys

from tandem.cluster.cli import main

sys.exit(main())
