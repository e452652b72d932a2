"""What a caller is told when its model cannot be loaded."""

import re

from tokenport_server.errors import Reason, RequestError, StartupError

# Libraries word part of a cause, so a path can be anywhere in it.
_PLACE = re.compile(
    r"""
    https?://\S+
    | (?<![\w:/.~-]) (?:[A-Za-z]:|~|\.{0,2}) [/\\]+  # a root, which a hub id lacks
      (?: (?:(?![.:,'"]\ )[^/\\])* [^/\\\s'"(] [/\\]+ )*  # folders, which may hold spaces but no end of a clause
    """,
    re.VERBOSE,
)


def load_failure(name: str, cause: Exception | None) -> RequestError:
    """The cause and what to try, without the server's folders and addresses. A bug's own words go only to the log."""
    why = _PLACE.sub(".../", str(cause)) if isinstance(cause, StartupError) else "The server's log says why."
    return RequestError(f"The model {name!r} could not be loaded. {why}", "model", Reason.MODEL_LOAD_FAILED)
