"""`python -m rocroller` is the `rocroller` command."""

from rocroller.cli.main import main

main()
