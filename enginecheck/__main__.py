"""`python -m enginecheck`."""

from enginecheck.cli import main

if __name__ == "__main__":
    main()
