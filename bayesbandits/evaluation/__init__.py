"""Off-policy evaluation: what a policy would have earned on the rounds of a log."""

from bayesbandits.evaluation.estimators import WeakEvidenceWarning, evaluate

__all__ = ["WeakEvidenceWarning", "evaluate"]
