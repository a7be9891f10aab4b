"""Logs on disk or on a cluster: what their cells mean, and how an agent learns from them."""
