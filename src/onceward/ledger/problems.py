"""The service's own refusals. The library has those about keys, tokens and the database."""

from typing import Any

from onceward import OncewardError


class Unauthorized(OncewardError):
    status, code, title = 401, "unauthorized", "API key required"

    def __init__(self) -> None:
        super().__init__("The API key is missing, wrong or revoked. Send Authorization: Bearer <API key>.")


class CurrencyMismatch(OncewardError):
    status, code, title = 400, "currency-mismatch", "The accounts hold different currencies"


class InsufficientFunds(OncewardError):
    status, code, title = 402, "insufficient-funds", "Insufficient funds"


class NotFound(OncewardError):
    status, code, title = 404, "not-found", "Not found"


class UnknownAccount(OncewardError):
    status, code, title = 404, "unknown-account", "Unknown account"

    def __init__(self, account_id: str) -> None:
        super().__init__(
            f"There is no account {account_id[:64]!r}. Case, spaces and Unicode form must match."
        )


class UnknownKey(OncewardError):
    status, code, title = 404, "unknown-key", "No record of this key"

    def __init__(self) -> None:
        super().__init__(
            "No record stands under this key. That never proves failure: the request may still be on its "
            "way, or its record may have expired. Retry under the same key."
        )


class MethodNotAllowed(OncewardError):
    status, code, title = 405, "method-not-allowed", "Method not allowed"


class RequestTimeout(OncewardError):
    status, code, title = 408, "request-timeout", "The request did not arrive in time"


class HeadTooLarge(OncewardError):
    status, code, title = 431, "head-too-large", "Request line and headers too large"


class AccountExists(OncewardError):
    status, code, title = 409, "account-exists", "The account id is in use"


class AccountNotEmpty(OncewardError):
    status, code, title = 409, "account-not-empty", "The account still holds money"


class BalanceOverflow(OncewardError):
    status, code, title = 409, "balance-overflow", "The balance would overflow"


class ReferenceUsed(OncewardError):
    status, code, title = 409, "reference-used", "The reference is already used"

    def __init__(self, transfer_id: str) -> None:
        super().__init__(f"Transfer {transfer_id} already has this reference. No money moved this time.")
        self.transfer_id = transfer_id

    def problem(self) -> dict[str, Any]:
        return {**super().problem(), "transfer": self.transfer_id}
