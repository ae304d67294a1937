"""Errors that a user can act on. Each message is one line: the cause, then the fix."""


class FieldmarkError(Exception):
    """Base class of every error that fieldmark raises deliberately."""


class PhotoError(FieldmarkError):
    """A photo cannot be read."""


class CollectionError(FieldmarkError):
    """A collection is missing, malformed or too small."""


class GuideError(FieldmarkError):
    """A guide is missing or corrupt, or already exists at the output path."""


class JudgmentError(FieldmarkError):
    """A judgment, or a file of judgments, is invalid."""


class BackboneError(FieldmarkError):
    """The backbone cannot be downloaded or run."""


class OutputError(FieldmarkError):
    """An output cannot be written, or its path already exists."""
