"""One sentence at a time through MiniLM, by a warm `Pipeline`: in this process, and on a pool."""

import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import edgepool

MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
SENTENCES = [f"Where is {'my new ' * n}card, and when will it come?" for n in range(8)]
CALLS = 200


def milliseconds(embed: edgepool.Pipeline) -> list[float]:
    times = []
    for call in range(-len(SENTENCES), CALLS):
        start = time.perf_counter()
        embed([SENTENCES[call % len(SENTENCES)]])
        times.append(1e3 * (time.perf_counter() - start))
    return times[len(SENTENCES) :]


def report(where: str, times: list[float]) -> None:
    slow = statistics.quantiles(times, n=20)[-1]
    print(f"{where}: median {statistics.median(times):.1f} ms, 95% within {slow:.1f} ms")


def main() -> None:
    with edgepool.Pool.local(1, "neon", threads=1) as pool:
        embed = edgepool.Pipeline(MODEL, pool, embed="mean")
        with ThreadPoolExecutor(len(SENTENCES)) as threads:
            list(threads.map(embed, ([sentence] for sentence in SENTENCES)))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"The client's peak with eight calls at once: {peak} MB")
        report("On a pool", milliseconds(embed))
    report("In this process", milliseconds(edgepool.Pipeline(MODEL, embed="mean", threads=1)))


if __name__ == "__main__":
    main()
