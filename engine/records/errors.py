"""A user's mistake, a failure on our side and a lost worker are different types. Anything else is a bug."""

from typing import Literal

from engine.records.base import Record

CANCELLED = "the request was cancelled"


class WarmloopError(Exception):
    """An expected error. Its message is one line that is fit to show to a user."""


class UserError(WarmloopError):
    """The request is wrong, and changed nothing."""


class NotFoundError(UserError):
    """What the request names does not exist, or belongs to someone else."""


class ConflictError(UserError):
    """The request clashes with what is stored, and will do so again if it is retried."""


class ContextLengthError(UserError):
    """The prompt, or the prompt and its reply, do not fit."""

    # Clients such as LiteLLM know this error by OpenAI's words for it, and then shorten the conversation.
    PHRASE = "this model's maximum context length is"

    def __init__(self, cause: str, context_length: int) -> None:
        super().__init__(f"{cause}; {self.PHRASE} {context_length} tokens")


class OverloadedError(WarmloopError):
    """Too much is queued. The same request will be taken later."""


class ServerError(WarmloopError):
    """The request was right but failed, on a full disk for example. It changed nothing."""


class StartupError(WarmloopError):
    """The server or a runtime cannot start. The message names the cause and the way out."""


class WorkerLostError(WarmloopError):
    """The worker went away, so the command is to be sent again to the next one."""


class StaleEpochError(WorkerLostError):
    """The command was meant for another runtime, and was not run."""


class AbortedError(WarmloopError):
    """A request was cancelled with part of its gradient added. So the worker has dropped the run's slot."""


class Failure(Record, frozen=True):
    """An error in a form that can be sent and stored."""

    kind: Literal["user", "server", "stale", "aborted"]
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, StaleEpochError):
            return cls("stale", str(error))
        if isinstance(error, AbortedError):
            return cls("aborted", str(error))
        return cls("user" if isinstance(error, UserError) else "server", str(error))

    def error(self) -> WarmloopError:
        kinds = {"user": UserError, "server": ServerError, "stale": StaleEpochError, "aborted": AbortedError}
        return kinds[self.kind](self.message)
