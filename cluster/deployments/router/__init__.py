"""A prefix-aware load balancer for several replicas.

Serve's own routers never see a request's body, so they cannot send a conversation to the replica that has it cached.
"""
