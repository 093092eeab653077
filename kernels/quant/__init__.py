"""The quantised weight formats, and their layouts on each kind of device."""
