"""The command line."""


def main() -> None:
    from chervil.cli.app import app

    app(prog_name="chervil")
