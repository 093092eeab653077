"""The markups in which models write tool calls. Each parser both reads its markup and gives a grammar for it."""
