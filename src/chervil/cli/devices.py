"""`chervil devices`."""

from chervil.api.functions import survey
from chervil.cli import terminal
from chervil.cli.terminal import Report
from chervil.devices import is_xla, resolve


def report() -> Report:
    found, missing = survey()
    return {
        "devices": [
            {"name": x.name, "description": x.description, "threads": x.threads, "software": x.is_software}
            for x in found
        ],
        "auto": resolve("auto"),
        "missing": [{"name": kind, "advice": advice} for kind, advice in missing.items()],
    }


def show(report: Report) -> None:
    rows = [(x["name"], _kind(x), x["description"]) for x in report["devices"]]
    terminal.table(["Device", "Kind", "Description"], rows)
    terminal.say(f"--device auto chooses {report['auto']}.")
    if any(x["software"] for x in report["devices"]):
        terminal.say("A software driver runs a device's code on the CPU. It serves for tests, and auto passes it over.")
    for x in report["missing"]:
        terminal.say(f"\nNo {x['name']}: {x['advice']}")


def _kind(device: Report) -> str:
    if device["name"] == "cpu":
        return f"CPU, {device['threads']} thread{'s' * (device['threads'] > 1)}"
    if is_xla(device["name"]):
        return "XLA"
    if device["software"]:
        return "software driver"
    return "OpenVX" if device["name"] == "openvx" else "GPU"
