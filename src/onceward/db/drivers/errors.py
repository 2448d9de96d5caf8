"""What every driver says when it cannot connect."""

from onceward.core.errors import SetupError, Unavailable


def cannot_connect() -> Unavailable:
    """Clients may read this, so the host and the reason stay in its cause."""
    return Unavailable("The database is unreachable. Nothing changed; retry under the same key.")


def malformed_url(scheme: str) -> SetupError:
    """It does not quote the URL, which may hold a password."""
    return SetupError(f"The database URL is malformed. Write {scheme}://user@host:port/name.")
