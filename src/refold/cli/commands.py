"""The commands and their options. Each imports its work when it runs, so that help is quick."""

from typing import Any

import click

from refold.errors import Error


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands)
@click.version_option(package_name="refold", message="refold %(version)s")
def main() -> None:
    """A memory-first compiler for neural-network graphs."""


@main.command()
@click.option("--memory", default="sublinear")
@click.option("--steps", type=click.IntRange(2), default=60)
@click.option("--layers", type=click.IntRange(1), default=24)
@click.option("--batch", type=click.IntRange(1), default=32)
def demo(**given: Any) -> None:
    """Train a deep model twice: keeping everything, then in less memory."""
    from refold.cli.demo import demo

    demo(**given)
