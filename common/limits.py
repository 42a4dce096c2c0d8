"""The stated limits. Input past one is refused before any work is done on it."""

MAX_ARMS = 200_000
MAX_AGENTS = 5_000
MAX_EXPERIMENTS = 200_000
MAX_HORIZON = 10**12
MAX_NAME_CHARS = 100
MAX_ARM_NAME_CHARS = 1_000
MAX_CONCURRENCY = 1_000
MAX_MESSAGE_BYTES = 128 * 2**20
MAX_TABLE_BYTES = 64 * 2**20
# Squares of larger rewards would overflow when summed.
MAX_REWARD = 1e100
MAX_SECONDS = 366 * 86_400
