"""Exceptions, named for whose fault they are. Each message gives the cause and the remedy."""


class UserError(ValueError):
    """The caller can mend it: exit code 2 from a command, a 4xx over HTTP."""


class BundleError(UserError):
    """A model bundle is missing, damaged or from a newer release."""


class TooMuchWork(UserError):
    """A ranking is over the limit that it was given: a 413 over HTTP."""


class BucketRefusal(UserError):
    """Object storage has no such bucket, or denies these credentials."""


class VersionHeld(Exception):
    """The gate held a new version back: exit code 3 from a command."""


class Unavailable(RuntimeError):
    """The caller did nothing wrong and may try again: exit code 1 from a command, a 503 over HTTP."""


class StoreUnavailable(Unavailable):
    """The history store did not answer, or could not write."""


class BucketUnavailable(Unavailable):
    """Object storage did not answer."""


class DeviceFull(Unavailable):
    """The GPU has too little free memory to load a model."""


class DeviceFault(Unavailable):
    """The GPU failed. With `fatal` its context is lost, and only a new process can recover."""

    def __init__(self, message: str, *, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal
