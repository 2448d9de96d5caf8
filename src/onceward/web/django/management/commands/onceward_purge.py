from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from onceward.core.errors import OncewardError
from onceward.web.django.config import get_onceward


class Command(BaseCommand):
    help = "Remove every expired idempotency record now, in small batches. Writes also do this as they go."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--database", help="A name from DATABASES. The default is the one in ONCEWARD.")

    def handle(self, *args: Any, **options: Any) -> str:
        try:
            return f"Expired records removed: {get_onceward(options['database']).purge()}"
        except OncewardError as error:
            raise CommandError(str(error)) from error
