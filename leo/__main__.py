"""`python -m leo` is `leo-rl`."""

from leo.cli import main

main()
