"""Images in requests: fetching and decoding their files, and writing them into a prompt."""
