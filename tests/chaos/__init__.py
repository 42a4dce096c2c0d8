"""The fault simulation. For many seeds: cd tests; python -m chaos FIRST COUNT"""

import asyncio
import tempfile
from pathlib import Path
from unittest import mock

from chaos.live import play_live
from chaos.rounds import play_rounds
from chaos.world import World


async def play(world, algorithm):
    await (play_live(world) if algorithm == "live" else play_rounds(world, algorithm))


def survive(seed):
    algorithm = ["elimination", "live", "elimination", "pooled", "paper", "paper-literal", "dpe2"][seed % 7]
    with tempfile.TemporaryDirectory() as folder:
        world = World(seed, Path(folder))
        try:
            with mock.patch("time.time", world.clock):
                asyncio.run(play(world, algorithm))
        except Exception as error:
            error.add_note(f"seed {seed}, {algorithm}; repeat it with: cd tests; python -m chaos {seed} 1")
            raise
        finally:
            world.store.close()
            world.families.close()
