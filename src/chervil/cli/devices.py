"""`chervil devices`."""

from chervil.api.functions import discover_devices
from chervil.cli import terminal
from chervil.cli.terminal import Report
from chervil.devices import device_class, resolve


def report() -> Report:
    found, missing = discover_devices()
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
    kind = device_class(device["name"])
    threads = f", {device['threads']} thread{'s' * (device['threads'] > 1)}" * kind.capabilities.is_host
    return "software driver" if device["software"] else kind.title.split()[-1] + threads
