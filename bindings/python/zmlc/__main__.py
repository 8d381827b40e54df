"""`python -m zmlc` is the `zmlc` command."""

from ._program import main

if __name__ == "__main__":
    main()
