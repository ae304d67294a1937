"""The entry point: command registration, log output and exit statuses."""

import io
import logging
import re
import signal
import sys
from collections.abc import Callable, Collection
from functools import wraps
from itertools import pairwise

import typer

from fieldmark.cli.build import build, demo, info, pack
from fieldmark.cli.common import EXIT_FAILURE
from fieldmark.cli.edit import add, audit, merge, regions, relabel, remove, rename
from fieldmark.cli.evaluate import evaluate, reproduce, simulate
from fieldmark.cli.identify import compare, identify, serve
from fieldmark.cli.similarity import judgments, learn, survey
from fieldmark.errors import FieldmarkError
from fieldmark.utils.progress import escape_control_characters, log, print_above_progress

EXIT_SIGPIPE, EXIT_SIGTERM = 141, 143  # as a shell reports these signals
COMMANDS = (  # in the order of `--help`
    *(demo, build, identify, serve, evaluate, info, add, remove, relabel, rename, merge, audit),
    *(pack, regions, compare, survey, learn, judgments, simulate, reproduce),
)
_PARAMETER = re.compile(r"`(\w+)(?:=([^`]+))?`", re.ASCII)
_RAY_ADDRESS = re.compile(r"auto|local|ray://.*|[\w.\[\]:-]+:\d+")

app = typer.Typer(
    help="Tell look-alike kinds apart from photos.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def translate_parameters(message: str, flags: Collection[str]) -> str:
    """Replace each backticked parameter in `message` with its flag, if that is in `flags`.

    `skip_missing` becomes --skip-missing, `device="cpu"` --device cpu, and `keypoints=False`
    --no-keypoints.
    """

    def translate(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2]
        flag = f"--no-{name}" if value == "False" else f"--{name}"
        if flag not in flags:
            return match[0]
        return flag if value in (None, "True", "False") else f"{flag} {value.strip('"\'')}"

    return _PARAMETER.sub(translate, message)


class _LogHandler(logging.Handler):
    """Prints each record as one line above any progress bar, with parameters as `flags`."""

    def __init__(self, flags: Collection[str] = ()) -> None:
        super().__init__()
        self._flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        message = translate_parameters(record.getMessage(), self._flags)
        print_above_progress(escape_control_characters(message), sys.stderr)


@app.callback()
def _install_log_handler(context: typer.Context) -> None:
    assert isinstance(context.command, typer.core.TyperGroup)
    command = context.command.commands[context.invoked_subcommand or ""]
    log.handlers = [_LogHandler({flag for parameter in command.params for flag in parameter.opts})]


def _handle_errors(command: Callable[..., int | None]) -> Callable[..., int]:
    """Wrap `command` so that it logs an expected error as one line, and returns an exit status."""

    @wraps(command)
    def run_command(**arguments: object) -> int:
        try:
            status = command(**arguments) or 0
            sys.stdout.flush()
            return status
        except FieldmarkError as error:
            log.error("%s", error)
        except OSError as error:
            sys.stdout = io.StringIO()  # otherwise the flush at interpreter exit fails again
            if isinstance(error, BrokenPipeError):
                return EXIT_SIGPIPE
            path, cause = error.filename or "the output", error.strerror or error
            log.error("Cannot use %s: %s. Check it, or choose another.", path, cause)
        return EXIT_FAILURE

    return run_command


for command in COMMANDS:
    app.command()(_handle_errors(command))


def insert_default_ray_address(arguments: list[str]) -> list[str]:
    """Rewrite a bare `--ray` as `--ray=local`. typer has no options with an optional value."""
    return [
        "--ray=local" if argument == "--ray" and not _RAY_ADDRESS.fullmatch(following) else argument
        for argument, following in pairwise([*arguments, ""])
    ]


def main(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    # On Windows, typer expands wildcards only in arguments that it reads from `sys.argv`.
    sys.argv[1:] = insert_default_ray_address(arguments) or ["--help"]
    log.handlers = [_LogHandler()]
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_SIGTERM))  # removes temporary files
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(app(prog_name="fieldmark", standalone_mode=False) or 0)
    except typer.TyperException as error:
        log.error("%s See `fieldmark --help`.", error.format_message())
    return EXIT_FAILURE
