"""Deep value iteration: a dual-stream network in place of the value table."""
