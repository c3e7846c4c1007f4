"""`python -m stolon`."""

from stolon.cli.app import main

main()
