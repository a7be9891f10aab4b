"""Planners: ways to choose an arm that know the belief protocol and no concrete model."""
