"""The `dmast` command: its table of subcommands, and how it ends."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import click

from dmast.errors import DmastError

# Each name is a click command in the module of that name, which is imported only when the command is run.
COMMANDS = {
    "demo": "Fill a real field under made-up clouds, and draw the result.",
    "fill": "Fill the gaps in NetCDF or Zarr data.",
    "update": "Take new or revised data into a store.",
    "watch": "Keep a store up to date with a growing source.",
    "info": "Show what a store holds, its model and its last update.",
    "validate": "Score the fill on observations that it has not seen.",
    "report": "Draw a filled store as one HTML page.",
    "forecast": "Forecast the next steps of each field.",
    "ensemble": "Combine several models' output into an estimate of the observations.",
}
_ARGUMENTS = "dmast.arguments"
_INTERRUPTED = 130


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"dmast.cli.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="dmast", message="dmast %(version)s")
def dmast() -> None:
    """Fill the gaps in climate data of any size, and keep it filled as new data arrive."""


def command_history() -> str:
    """The `history` line for the output of the running command."""
    from dmast.labels.history import history_line

    return history_line(["dmast", *click.get_current_context().meta[_ARGUMENTS]])


def run(arguments: Sequence[str | os.PathLike]) -> int:
    """Run one command and return its exit status. A failure prints one line."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return dmast.main([str(word) for word in arguments], "dmast", standalone_mode=False) or 0
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return error.exit_code
        except click.ClickException as error:
            _fail(error.format_message())
            return error.exit_code
        except click.Abort:
            _fail("interrupted")
            return _INTERRUPTED
        except Exception as error:
            if os.environ.get("DMAST_TRACEBACK"):
                raise
            _fail(_explain(error))
            return 1


def _explain(error: Exception) -> str:
    if isinstance(error, DmastError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; set a lower --memory"
    return f"{type(error).__name__}: {error} (set DMAST_TRACEBACK=1 for the traceback)"


def _fail(message: str) -> None:
    if "://" in message:  # else spare a slip of the keyboard the wait for xarray
        from dmast.labels.redact import redact

        message = redact(message)
    click.echo(f"dmast: error: {' '.join(message.split())}", err=True)


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: str | None = None,
) -> None:
    """Print dmast's own warnings as one line. Those of libraries are for developers, who can ask with -W."""
    ours = category.__module__.startswith("dmast") or (
        category is UserWarning and Path(filename).is_relative_to(Path(__file__).parents[1])
    )
    if ours or sys.warnoptions:
        click.echo(f"dmast: warning: {message}", err=True)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a scheduler's kill cleans up too
    status = run(sys.argv[1:])
    if status == _INTERRUPTED:
        # Clusters are closed and scratch files gone by now. Do not wait for threads that are still computing.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
