"""What stands before several replicas. Serve's own routers never see a body, so cannot tell one chat from another."""
