"""Who may load and unload models."""

from tokenport._keys import bears_key
from tokenport_server.errors import Reason, RequestError
from tokenport_server.rpc.status import Context


def check_admin(context: Context, key: str | None) -> None:
    if not key:
        raise RequestError("This call is off. Start the server with --admin-key.", reason=Reason.ADMIN_OFF)
    given = next((value for name, value in context.invocation_metadata() or () if name == "authorization"), "")
    if not bears_key(str(given), key):
        message = "This call needs the admin key, in the metadata `authorization: Bearer KEY`."
        raise RequestError(message, reason=Reason.INVALID_KEY)
