"""How both tiers read a key from a request."""

import hmac


def bears_key(authorization: str, key: str) -> bool:
    """Whether a header is `Bearer KEY`. The time taken tells nothing of the key."""
    scheme, _, token = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(token.encode(errors="replace"), key.encode())
