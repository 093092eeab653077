"""The models behind one port, and the policy that loads and unloads them."""
