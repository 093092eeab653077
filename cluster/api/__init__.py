"""The HTTP API.

A request goes down through `http` (routing and access), `protocols` (OpenAI's and Anthropic's formats) and `generation`
(the part that all formats share) to `tandem.cluster.client`. Its tokens come back up the same way.
"""
