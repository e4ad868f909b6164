"""The commands, grouped by job, each with the example that its help shows."""

from collections.abc import Callable
from typing import Any

from typer.core import TyperGroup

from isogloss.cli import (
    align_commands,
    migration_commands,
    query_commands,
    report_commands,
    study_commands,
    text_commands,
)

COMMAND_GROUPS: dict[str, dict[Callable[..., None], str]] = {
    "Align": {
        align_commands.demo: "",
        text_commands.train: "corpus.txt -o en.bin",
        align_commands.align: "en.vec de.vec -o en-de.iso --dictionary en-de.tsv",
        align_commands.add: "en-de.iso fr.vec -o three.iso",
    },
    "Use an alignment": {
        query_commands.translate: "en-de.iso dog house -k 3",
        query_commands.lexicon: "en-de.iso -o lexicon.csv --mutual",
        query_commands.apply: "en-de.iso de.vec -o de.mapped.vec",
        query_commands.evaluate: "en-de.iso test.tsv",
        report_commands.report: "en-de.iso -o report.html",
    },
    "Change encoder": {
        migration_commands.migrate: "old.parquet new.parquet -o m.iso",
        migration_commands.export: "m.iso --from new -o map.npz",
    },
    "Compare periods": {text_commands.shift: "--text 1900/ 1950/ 2000/ -o shift.html"},
    "Research": {
        align_commands.methods: "vecmap-supervised",
        study_commands.study: "ablation --data data/vecmap -o results/ablation",
    },
}


class GroupedCommands(TyperGroup):
    """Typer groups commands only through rich, whose import would slow `--help` down."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write the commands to `formatter` in the sections of `COMMAND_GROUPS`, with any others under "Research"."""
        ungrouped = dict(self.commands)
        sections = {
            title: [ungrouped.pop(command.__name__) for command in commands]
            for title, commands in COMMAND_GROUPS.items()
        }
        sections["Research"] += ungrouped.values()
        for title, commands in sections.items():
            with formatter.section(title):
                formatter.write_dl([(f"{command.name:9}", command.get_short_help_str(95)) for command in commands])
