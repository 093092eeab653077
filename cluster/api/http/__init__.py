"""The ASGI application: its routes, access control and body parsing, and the operator's endpoints."""
