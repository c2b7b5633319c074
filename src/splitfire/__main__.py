"""`python -m splitfire`, for a checkout that is not installed."""

from splitfire.cli.main import main

main()
