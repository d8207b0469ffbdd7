"""The one exception that dmast raises for a problem that its user can mend."""


class DmastError(ValueError):
    """Bad input or an impossible request. The message is one line: what is wrong, and what to do."""
