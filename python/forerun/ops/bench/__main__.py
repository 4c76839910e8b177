import argparse
import statistics
import time
from collections.abc import Callable

import torch

from .cases import Shape, Work, attention_cases, index_cases, matmul_cases, scan_cases

GRAPH_CALLS = 50


def timer_of(work: Work) -> Callable[[], float]:
    """Returns a timer for one call, in seconds. On a GPU, it replays a graph of many calls."""
    work()
    if torch.get_default_device().type == "cpu":

        def time_call() -> float:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        return time_call

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(GRAPH_CALLS):
            work()

    def time_graph() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # the second is queued before this one ends, so its launch is not timed
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / GRAPH_CALLS

    return time_graph


def medians(repeats: int, *works: Work) -> list[float]:
    """The median time of each work, measured in alternation."""
    timers = [timer_of(work) for work in works]
    runs = [[timer() for timer in timers] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*runs, strict=True)]


def report(shape: Shape, batches: list[int], rows: list[int], repeats: int) -> None:
    torch.manual_seed(0)
    print(f"\n{'Indices and masks, µs':32}" + "".join(f"{f'batch {batch}':>12}" for batch in batches))
    cases = [index_cases(batch) for batch in batches]
    for name in cases[0]:
        times = medians(repeats, *(works[name] for works in cases))
        print(f"{name:32}" + "".join(f"{1e6 * seconds:12.1f}" for seconds in times))

    print(f"\n{f'Batch {batches[0]}, 4 rows each':32}{'µs':>12}{'bandwidth':>12}")
    floats = torch.ones(shape.cold_bytes)
    for name, work, size in scan_cases(batches[0], shape):
        seconds, reading = medians(repeats, work, floats.sum)
        print(f"{name:32}{1e6 * seconds:12.1f}{size / seconds / (floats.nbytes / reading):12.0%}")

    for title, pairs in (
        ("Matmul, µs", matmul_cases),
        (f"Attention to {shape.context} keys, µs", attention_cases),
    ):
        print(f"\n{title:32}{'Forerun':>12}{'PyTorch':>12}{'speed-up':>12}")
        for name, *works in pairs(rows, shape):
            ours, theirs = medians(repeats, *works)
            print(f"{name:32}{1e6 * ours:12.1f}{1e6 * theirs:12.1f}{theirs / ours:12.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m forerun.ops.bench", description="Times forerun.ops on random inputs."
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 4096])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 16, 32, 64])
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    if min(*options.batches, *options.rows, options.repeats) < 1 or max(options.rows) > Shape.context:
        parser.error(f"all numbers must be at least 1, and --rows at most {Shape.context}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; use --device cpu")
    print(
        torch.cuda.get_device_name()
        if options.device == "cuda"
        else f"CPU, {torch.get_num_threads()} threads"
    )
    with torch.device(options.device):
        report(Shape(), options.batches, options.rows, options.repeats)


if __name__ == "__main__":
    main()
