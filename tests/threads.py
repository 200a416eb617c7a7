"""Plays many ranks on threads of one process, for tests that need too many cases to fork for each."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from shardfmt.distributed.team import RankContext
from shardfmt.engine.progress import Meter
from shardfmt.engine.write.protocol import PlanCache
from shardfmt.training.save.driver import PathTarget, SaveOptions, capture_state, run_save


def on_threads(size, function):
    """What `function(seat)` returns or raises for each rank."""
    board = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(function, RankContext(board, rank, size)) for rank in range(size)]
    return [future.exception() or future.result() for future in futures]


def save_states(states, path, **options):
    """Save one state per rank."""

    def save(seat):
        chosen, meter = SaveOptions(**options), Meter()

        def capture():
            return capture_state(states[seat.rank], chosen, seat, meter)

        return run_save(capture, PathTarget(path, False), chosen, seat, PlanCache(), meter)

    results = on_threads(len(states), save)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
