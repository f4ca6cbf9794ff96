"""The `undivided` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
from collections.abc import Sequence

from undivided.cli import doctor, explain, precompile, run
from undivided.cli.bench import command as bench_command
from undivided.cli.errors import UsageError

COMMANDS = {"bench": bench_command, "doctor": doctor, "explain": explain, "precompile": precompile, "run": run}


def main(argv: Sequence[str] | None = None) -> int:
    # Without abbreviations, each of which a later option could break.
    parser = argparse.ArgumentParser("undivided", description="Fused, exact attention for PyTorch.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False))
    arguments = parser.parse_args(argv)
    try:
        return COMMANDS[arguments.command].run(arguments)
    except UsageError as error:
        parser.exit(2, f"undivided {arguments.command}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted\n")
