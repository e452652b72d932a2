"""Who may load and unload models."""

import hmac

from tokenport_server.errors import Reason, RequestError
from tokenport_server.rpc.status import Context


def check_admin(context: Context, key: str | None) -> None:
    if not key:
        raise RequestError("This call is off. Start the server with --admin-key.", reason=Reason.ADMIN_OFF)
    given = next((value for name, value in context.invocation_metadata() or () if name == "authorization"), "")
    scheme, _, token = str(given).partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode(errors="replace"), key.encode()):
        message = "This call needs the admin key, in the metadata `authorization: Bearer KEY`."
        raise RequestError(message, reason=Reason.INVALID_KEY)
