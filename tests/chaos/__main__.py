import logging
import sys

from chaos import survive

if __name__ == "__main__":
    logging.disable()
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        survive(seed)
    print(f"seeds {first} to {first + count - 1} passed")
