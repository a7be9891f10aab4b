"""Why a decision cannot take an outcome."""


class RefusedOutcome(ValueError):
    """A decision cannot take an outcome. In a batch, `row` says which."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class DuplicateOutcome(RefusedOutcome):
    """The decision already has its outcome. A service that retries its calls can ignore this."""


class ExpiredDecision(RefusedOutcome):
    """The outcome came after the decision's window had closed."""


class UnknownDecision(RefusedOutcome):
    """The agent holds no decision with this id."""
