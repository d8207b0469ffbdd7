"""`python -m dmast` is the `dmast` command."""

from dmast.cli.main import main

if __name__ == "__main__":
    main()
