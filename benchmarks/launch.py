"""What a launch costs, beside the peers: four arguments, new each time, with every check on."""

import sys
from pathlib import Path

import trio

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import hsastream as hs
from benchmarks import peers
from benchmarks.common import command_line, race
from benchmarks.forms import forms
from hsastream.bench.overhead import BATCH, Launcher


async def ours(device: hs.Device) -> peers.Entries:
    launcher = await Launcher.make(device)
    ways = {"hsastream": launcher.issue, "hsastream, bound": launcher.issue_bound}
    return peers.Entries(
        sustained={"hsastream": launcher.to_completion(launcher.issue)},
        round_trip={"hsastream": launcher.round_trips},
        host_cost={name: launcher.host_cost(issue) for name, issue in ways.items()},
    )


async def main() -> None:
    options = command_line(__doc__)
    async with hs.open_device(options.device) as device:
        we, they = await ours(device), peers.Entries()
        try:
            print(device, peers.versions(device))
            they = peers.launchers(device, BATCH)
        except Exception as error:
            print(device, f"The peers are left out: {type(error).__name__}: {error}")
        for title, mine, theirs, count in [
            ("Launches, through to completion", we.sustained, they.sustained, 20 * BATCH),
            ("Launch and await", we.round_trip, they.round_trip, 2 * BATCH),
            ("Host cost of a launch", we.host_cost, they.host_cost, 20 * BATCH),
        ]:
            if theirs or they == peers.Entries():
                await race(device, title, mine | theirs, count, options.rounds)
        title = "Host cost of each form of launch"
        await race(device, title, await forms(device), 4 * BATCH, options.rounds)


if __name__ == "__main__":
    trio.run(main)
