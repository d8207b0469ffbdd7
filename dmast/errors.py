"""The one exception that dmast raises for a problem that its user can mend, and its warning."""


class DmastError(ValueError):
    """Bad input or an impossible request. The message is one line: what is wrong, and what to do."""


class ConvergenceWarning(UserWarning):
    """An iteration reached its limit before its tolerance. The message gives the residual."""
