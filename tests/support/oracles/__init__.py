"""Other projects' programs and definitions, which give the tests their expected values."""
