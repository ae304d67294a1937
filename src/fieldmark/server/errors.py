"""Errors of the server's state. `app.handle_error` maps each to an HTTP status."""

from fieldmark.errors import FieldmarkError


class NotFoundError(FieldmarkError):
    """The requested resource is unknown or has expired."""


class ConflictError(FieldmarkError):
    """The request conflicts with the server's current state."""


class GoneError(FieldmarkError):
    """The requested resource existed, and is permanently unavailable."""
