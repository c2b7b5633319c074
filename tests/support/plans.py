"""Runs `splitfire plan` in this process."""

from typer.testing import CliRunner

from splitfire.cli.main import app


def plan(model, gpus, *flags):
    return CliRunner().invoke(app, ["plan", str(model), "--gpus", gpus, *flags], catch_exceptions=False).stdout
