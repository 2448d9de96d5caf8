"""What the API takes and gives. These definitions both validate requests and make the OpenAPI schemas."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

MAX_MONEY = 2**63 - 1
WITHOUT_NUL = r"^[^\u0000]*$"  # PostgreSQL cannot store one
CURRENCY_CODE = r"^[A-Za-z][A-Za-z0-9]{2,11}$(?!\n)"

AccountId = Annotated[str, Meta(min_length=1, max_length=64, pattern=WITHOUT_NUL, examples=["A"])]
Reference = Annotated[
    str, Meta(min_length=1, max_length=255, pattern=WITHOUT_NUL, description="Unique in a tenant, for ever.")
]
Name = Annotated[str, Meta(max_length=255, pattern=WITHOUT_NUL)]
Currency = Annotated[str, Meta(pattern=CURRENCY_CODE, description="Kept in upper case.", examples=["EUR"])]
Amount = Annotated[int, Meta(ge=1, le=MAX_MONEY, description="Whole minor units.", examples=[100])]
Balance = Annotated[int, Meta(ge=0, le=MAX_MONEY, description="Whole minor units.", examples=[500])]
Limit = Annotated[int, Meta(ge=1, le=1000)]
Cursor = Annotated[str, Meta(max_length=400, description="The `next` of the page before.")]


class Input(Struct, forbid_unknown_fields=True, gc=False):
    pass


class NewAccount(Input):
    id: AccountId
    balance: Balance
    name: Name | None = None
    currency: Currency | None = None


class AccountChange(Input):
    name: Name | None


class AccountPair(Input):
    from_id: AccountId = field(name="from")
    to_id: AccountId = field(name="to")

    def __post_init__(self) -> None:
        if self.from_id == self.to_id:
            raise ValueError("`from` and `to` are the same account")


class NewTransfer(AccountPair):
    amount: Amount
    reference: Reference | None = None


class PageQuery(Input):
    limit: Limit = 100
    cursor: Cursor = ""


class TransferQuery(PageQuery):
    account: AccountId | None = None
    reference: Reference | None = None


class Account(Struct):
    id: AccountId
    name: Name | None
    currency: Currency | None
    balance: Balance
    version: int


class Transfer(Struct, omit_defaults=True, gc=False):
    id: str
    status: Literal["completed"]
    from_id: AccountId = field(name="from")
    to_id: AccountId = field(name="to")
    amount: Amount
    created_at: datetime
    currency: Currency | None = None
    reference: Reference | None = None


class Page[T](Struct):
    items: list[T]
    next: Cursor | None


class Token(Struct):
    token: str


class RecordedResponse(Struct):
    status: int
    headers: dict[str, str]
    body: Any


class KeyRecord(Struct):
    key: str
    state: str
    completed_at: datetime | None
    expires_at: datetime | None
    response: RecordedResponse | None


class Health(Struct):
    status: Literal["ok"]


class Problem(Struct):
    """RFC 9457. `transfer` names the transfer that already has a reference."""

    type: str
    title: str
    status: int
    detail: str
    transfer: str | None = None
