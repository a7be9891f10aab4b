"""What people inspect: the ArviZ export, checks of the posterior, its path over time, and plots."""
