"""What decisions use, against reference posteriors. Run it as `python -m experiments.accuracy`."""
