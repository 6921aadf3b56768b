"""`python -m planned_fetch` is the `planned-fetch` command."""

from planned_fetch.cli.main import main

if __name__ == "__main__":
    main(prog_name="planned-fetch")
