"""Find the best of 30 model settings when each test is slow, and stop paying once the answer is clear.

python examples/search.py
"""

import asyncio
import random

import brigand

SETTINGS = [f"temperature={step / 20}" for step in range(30)]


async def passes_a_test(setting: str, pull: brigand.Pull) -> bool:
    """Stands in for a call to a model. `pull.index` is unique in the fleet, so it can pick the test case."""
    await asyncio.sleep(0.05)
    temperature = float(setting.partition("=")[2])
    return random.Random(pull.index).random() < 0.9 - 0.6 * abs(temperature - 0.4)


if __name__ == "__main__":
    result = brigand.run(
        arms=SETTINGS, reward_fn=passes_a_test, agents=2, concurrency=25, budget=5000, stop_at=0.95, tolerance=0.05
    )
    print(f"{result.best_arm} is best, or within 0.05 of it ({result.ending}, after {result.spent} calls)")
