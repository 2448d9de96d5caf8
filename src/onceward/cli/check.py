"""`onceward check`: options, the confirmation, and the printed report."""

import dataclasses
import json
import os
import re
import shutil
import signal
import sys
import textwrap
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import httpx

from onceward import InvalidRequest
from onceward.check.body import guess_content_type
from onceward.check.options import Options
from onceward.check.redact import display
from onceward.check.report import Report, Result, Verdict
from onceward.check.runner import most_operations, run
from onceward.check.wire import is_loopback, with_basic_auth
from onceward.web import fingerprint_request

_MAX_BODY_BYTES = 10 * 2**20
_WRITES, _WRITES_PER_KILL = 250, 15
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_COLOURS = {
    Verdict.PASSED: "green",
    Verdict.NOTED: "cyan",
    Verdict.FAILED: "red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.SKIPPED: None,
}


# These types never quote a value in an error, since it may be a credential.
class _Header(click.types.StringParamType):
    name = "'Name: value'"
    envvar_list_splitter = "\n"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        name, colon, text = (part.strip() for part in value.partition(":"))
        if not (colon and _HEADER_NAME.fullmatch(name) and text.isascii() and text.isprintable()):
            self.fail("write it as 'Name: value', in printable ASCII", param, ctx)
        return name, text


def _url(ctx: click.Context, param: click.Parameter, value: str | None) -> httpx.URL | None:
    if value is None:
        return None
    try:
        url = httpx.URL(value.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 2**16:
        raise click.BadParameter("give a whole URL, such as http://127.0.0.1:8000/transfers")
    return url


def _body(ctx: click.Context, param: click.Parameter, value: str | None) -> bytes | None:
    if value is None or not value.startswith("@"):
        return None if value is None else os.fsencode(value)
    try:
        with Path(value[1:]).open("rb") as file:
            content = file.read(_MAX_BODY_BYTES + 1)
    except OSError as error:
        raise click.BadParameter(f"cannot read {value[1:]}: {error.strerror}") from None
    if len(content) > _MAX_BODY_BYTES:
        raise click.BadParameter("the file is over 10 MiB")
    return content.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n") if guess_content_type(content) else content


def _seconds(ctx: click.Context, param: click.Parameter, value: str) -> float:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(ms|s|m|h)", value.strip().lower())
    if not match or not float(match[1]):
        raise click.BadParameter("give a duration above zero, such as 500ms or 2s")
    return float(match[1]) * {"ms": 0.001, "s": 1, "m": 60, "h": 3600}[match[2]]


def _option[Command: Callable[..., Any]](
    flag: str, *names: str, **settings: Any
) -> Callable[[Command], Command]:
    envvar = "ONCEWARD_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=envvar, show_default=True, **settings)


def _headers[Command: Callable[..., Any]](flag: str, *names: str, help: str) -> Callable[[Command], Command]:
    return _option(flag, *names, type=_Header(), multiple=True, metavar="'NAME: VALUE'", help=help)


def _duration[Command: Callable[..., Any]](
    flag: str, default: str, help: str
) -> Callable[[Command], Command]:
    name = flag.removeprefix("--") + "_seconds"
    return _option(flag, name, default=default, callback=_seconds, metavar="DURATION", help=help)


@click.command(epilog="Every option also reads ONCEWARD_<OPTION>, such as ONCEWARD_HEADER.")
@click.argument("url", envvar="ONCEWARD_URL", callback=_url)
@_option(
    "--data",
    "-d",
    required=True,
    callback=_body,
    metavar="BODY",
    help="A body that the API accepts again and again, or @file. {{unique}} in it is new for each operation.",
)
@_headers("--header", "-H", help="Sent with each request. Repeatable.")
@_option(
    "--effects",
    callback=_url,
    metavar="URL",
    help="Answers with a JSON number or list to count effects by. End it with #field to pick a field.",
)
@_headers("--effects-header", help="For --effects, which gets --header only on the API's own origin.")
@_headers("--other-header", help="A second caller's credentials. Replaces the --header of that name.")
@_option("--other-data", callback=_body, metavar="BODY", help="Another valid body.  [default: amount + 1]")
@_option(
    "--command", metavar="COMMAND", help="Starts the server, so that it can be killed around its commit."
)
@_option("--kills", type=click.IntRange(2, 1000), default=16, help="How often --command's server is killed.")
@_option(
    "--method",
    "-X",
    type=click.Choice(["POST", "PATCH", "PUT", "DELETE"], case_sensitive=False),
    default="POST",
)
@_option("--key-header", default="Idempotency-Key", metavar="NAME", help="The header that carries the key.")
@_option(
    "--max-writes",
    type=click.IntRange(min=1),
    help=f"The most writes to send.  [default: {_WRITES}, and {_WRITES_PER_KILL} a kill]",
)
@_duration("--timeout", "30s", "How long to wait for one answer.")
@_duration("--patience", "70s", "How long to retry a busy key. Set it above the server's lease.")
@_duration("--settle", "200ms", "How long the --effects count must be still to be believed.")
@_option("--yes", "-y", is_flag=True, help="Do not ask before writing to an address that is not loopback.")
@_option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(*, yes: bool, as_json: bool, **given: Any) -> None:
    """Test whether an API is safe to retry. Sends real writes.

    Exits with 0 when it passed; 1 for a repeated or missing effect, or another request's answer;
    2 when it could not test.
    """
    options = _options(**given)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that --command is stopped too.
    try:
        _announce(options, ask=not yes and not is_loopback(options.url))
        report = run(options, lambda line: click.echo(line, err=True))
    except KeyboardInterrupt, click.Abort:
        # Here and below, the usual exit code would be 1, which accuses the API.
        report = Report(url=display(options.url), error="interrupted")
    except _Declined:
        report = Report(url=display(options.url), error="not confirmed, so nothing was sent; see --yes")
    except Exception:
        traceback.print_exc()
        report = Report(url=display(options.url), error="the checker itself failed")
    finally:
        signal.signal(signal.SIGTERM, previous)
    if as_json:
        outcome = {"verdict": report.verdict, "exit_code": report.exit_code}
        click.echo(json.dumps(outcome | dataclasses.asdict(report), indent=2))
    else:
        _print_report(report)
    sys.exit(report.exit_code)


def _options(
    *,
    header: list[tuple[str, str]],
    other_header: list[tuple[str, str]],
    effects_header: list[tuple[str, str]],
    max_writes: int | None,
    **given: Any,
) -> Options:
    headers = with_basic_auth(httpx.Headers(header), given["url"])
    if not _HEADER_NAME.fullmatch(given["key_header"]):
        raise click.UsageError("--key-header takes a header's name alone.")
    for name in (given["key_header"], "Content-Length"):
        if name in headers or name in httpx.Headers(other_header):
            raise click.UsageError(f"Leave out the {name} header: the checker sets it for each request.")
    if given["data"] and "content-type" not in headers:
        if (content_type := guess_content_type(given["data"])) is None:
            raise click.UsageError("--data is neither JSON nor a form. Mend it, or set Content-Type.")
        headers["Content-Type"] = content_type
    other_headers = headers.copy()
    other_headers.update(other_header)
    if other_header and _as_understood(other_headers) == _as_understood(headers):
        raise click.UsageError("--other-header must name a different caller from --header.")
    if _same_meaning(headers.get("content-type", ""), given["data"], given["other_data"]):
        raise click.UsageError("--other-data must differ from --data in more than order and spelling.")
    if given["command"] and not given["effects"]:
        raise click.UsageError("--command needs --effects: no answer shows what a killed request did.")
    if given["command"] and os.name != "posix":
        raise click.UsageError("--command needs process groups, which this system lacks.")
    return Options(
        headers=headers,
        other_headers=other_headers if other_header else None,
        effects_headers=httpx.Headers(effects_header),
        max_writes=max_writes or _WRITES + (_WRITES_PER_KILL * given["kills"] if given["command"] else 0),
        **given,
    )


def _as_understood(headers: httpx.Headers) -> dict[str, str]:
    """An authentication scheme has no case."""
    scheme, _, credential = headers.get("authorization", "").partition(" ")
    return {**headers, "authorization": f"{scheme.lower()} {credential.strip()}"}


def _same_meaning(content_type: str, data: bytes, other: bytes | None) -> bool:
    try:
        meaning = partial(fingerprint_request, "POST", "/", b"", content_type)
        return other is not None and meaning(data) == meaning(other)
    except InvalidRequest:  # too deep or too wide to compare
        return data == other


class _Declined(Exception):
    pass


def _announce(options: Options, *, ask: bool) -> None:
    raised = options.other_data is None and options.changed_data is not None
    click.echo(
        f"This sends real writes to {display(options.url)}: {options.max_writes} at most.\n"
        f"A correct server carries out up to {most_operations(options)} of them; a faulty one, more."
        + ("\nA few have the amount raised by one in its last digit." if raised else ""),
        err=True,
    )
    try:
        confirmed = not ask or click.confirm("That address is not loopback. Send them?", err=True)
    except click.Abort:
        confirmed = False
    if not confirmed:
        raise _Declined


def _print_report(report: Report) -> None:
    if report.error:
        click.secho(f"\nCould not test: {report.error}", fg="yellow")
        return
    click.echo()
    title_width = max(len(trial.title) for trial in report.trials) + 2
    verdict_width = max(len(trial.verdict) for trial in report.trials) + 2
    margin = title_width + verdict_width
    text_width = max(40, shutil.get_terminal_size((120, 0)).columns - margin)
    for trial in report.trials:
        lines = [
            line for text in (trial.detail, *trial.departures) for line in textwrap.wrap(text, text_width)
        ]
        verdict = click.style(trial.verdict.ljust(verdict_width), fg=_COLOURS[trial.verdict])
        click.echo(trial.title.ljust(title_width) + verdict + ("\n" + " " * margin).join(lines))
    for trial in report.trials:
        _print_evidence(trial)
    if report.not_seen:
        click.echo("\nThis run could not see:\n" + "\n".join(f"  {line}" for line in report.not_seen))
    tally = Counter(trial.verdict for trial in report.trials)
    counts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in Verdict if tally[verdict])
    step = f" One effect moved the count by {report.effect_step}." if report.effect_step else ""
    headline = click.style(report.verdict.upper(), fg=_COLOURS[report.verdict], bold=True)
    click.echo(f"\n{headline}: {counts}. Sent {report.writes_sent} writes.{step}")


def _print_evidence(trial: Result) -> None:
    if trial.evidence:
        click.secho(f"\n{trial.title}: {trial.detail}", bold=True)
        click.echo("\n".join(f"  {line}" for line in trial.evidence))
    if trial.fix:
        click.echo(f"  Fix: {trial.fix}")
