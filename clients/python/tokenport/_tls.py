"""TLS towards a model server."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files. `ca` has signed the server's certificate; without it, the public authorities are trusted.

    `cert` and `key` are the caller's own, for a server that asks for mutual TLS.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        """Raises ValueError if a file cannot be used."""
        key, cert = read_identity(self.cert, self.key) or (None, None)
        return grpc.ssl_channel_credentials(read_certificates(self.ca) if self.ca else None, key, cert)


def read_certificates(file: File) -> bytes:
    """Checked here, since gRPC would take any bytes and then fail each handshake. Raises ValueError."""
    pem = _read(file)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except ssl.SSLError:
        raise ValueError(f"{file} holds no certificate in PEM form.") from None
    return pem


def read_identity(cert: File | None, key: File | None) -> tuple[bytes, bytes] | None:
    """The private key and the certificate chain, if either is given. Raises ValueError."""
    if not (cert or key):
        return None
    if not (cert and key):
        raise ValueError("A TLS certificate and its private key must be given together.")
    chain, secret = read_certificates(cert), _read(key)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")  # or OpenSSL asks for one
    except ssl.SSLError:
        raise ValueError(f"{key} is not the private key of {cert}, in PEM form and without a password.") from None
    return secret, chain


def _read(file: File) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {file}: {error.strerror}.") from None
