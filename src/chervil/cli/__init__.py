"""The command line. `app` declares the flags; each command's module makes a report and shows it."""


def main() -> None:
    from chervil.cli.app import app

    app(prog_name="chervil")
