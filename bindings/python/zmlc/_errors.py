"""The exceptions. Each has zmlc's own message."""


class Error(Exception):
    """Any of zmlc's failures."""


class ArgumentError(Error, ValueError):
    """A wrong name, dtype or shape, or a value that the model refuses."""


class FileError(Error, OSError):
    """A file that cannot be read, is damaged, or does not suit this release or this machine."""


class MissingFileError(FileError, FileNotFoundError):
    """There is no such artifact."""


class PlatformError(Error, RuntimeError):
    """A plugin or a device that is missing or cannot be used."""


class RunError(Error, RuntimeError):
    """A program that failed as it loaded or ran."""


class CompileError(Error):
    """A model that could not be exported or compiled."""
