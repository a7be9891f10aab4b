"""Value iteration on the belief MDP."""
