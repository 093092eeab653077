"""The front end's client of the engine. It deals in token ids, and knows nothing of HTTP or text."""
