"""The neural belief: a network trained from bounded replay, with uncertainty from its gradients."""
