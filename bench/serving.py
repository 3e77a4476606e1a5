"""Times `tine serve`: streams beside `tine bench`, a cached prefix, clients beside llama-server, or
how long streams wait while long prompts arrive.

Prompts are seeded token ids, so a bare config.json will do for MODEL.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from programs import BUILD, print_cells, print_heading, run_json
from servers import Server, complete, events, serving

PLAIN_IDS = range(1000, 30000)  # in most vocabularies, and no control tokens
PROMPTS = random.Random(0)
STREAM_PROMPT = 128
ENDLESS = 1 << 24  # tokens: more than a context holds, so the answer runs to its end
SENDERS = 2  # so that one long prompt is waiting whenever another ends
PROMPTS_IN_A_ROUND = 8
SHORT_ANSWER = 4


def fresh_prompt(length: int) -> list[int]:
    return PROMPTS.choices(PLAIN_IDS, k=length)


def serve(options: argparse.Namespace) -> contextlib.AbstractContextManager[Server]:
    return serving(options.tine, "serve", options.model, "--device", options.device)


def report(names: tuple[str, str], rounds: list[tuple[float, float]]) -> None:
    for name, values in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{name:<28}{statistics.median(values):>12,.3f}")
    ratios = [first / second for first, second in rounds]
    each = " ".join(f"{ratio:.3f}" for ratio in ratios)
    print(f"{'ratio':<28}{statistics.median(ratios):>12.3f}  each round's: {each}")


def decode_rate(server: Server, options: argparse.Namespace) -> float:
    """Summed over the clients, for as long as all of them are decoding."""
    prompts = [fresh_prompt(options.prompt) for _ in range(options.clients)]
    tokens = options.generate + options.clients
    with ThreadPoolExecutor(options.clients) as pool:
        timings = list(pool.map(lambda prompt: complete(server, prompt, tokens), prompts))
    arrivals = [timing.chunks[:tokens] for timing in timings]
    start, end = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    return sum(start < moment <= end for times in arrivals for moment in times) / (end - start)


def stream(options: argparse.Namespace) -> None:
    sizes = ("--depth", options.prompt, "--generate", options.generate, "--batch", options.clients)
    command = ("bench", options.model, "--device", options.device, "--prompt", 0, "--repeat", 1)
    rounds = []
    with serve(options) as server:
        decode_rate(server, options)
        for _ in range(options.rounds):
            direct = run_json(options.tine, *command, "--json", *sizes)["decode_tok_s"]
            rounds.append((decode_rate(server, options), direct))
    report(("tokens/s over HTTP", "tokens/s in tine bench"), rounds)


def prefix(options: argparse.Namespace) -> None:
    """Each request is the prefix and 20 tokens of its own."""
    rounds = []
    with serve(options) as server:
        for _ in range(options.rounds):
            shared = fresh_prompt(options.prompt)
            cold, warm = (complete(server, shared + fresh_prompt(20), 1) for _ in range(2))
            rounds.append((cold.chunks[0] - cold.sent, warm.chunks[0] - warm.sent))
    report(("seconds to a token, cold", "with the prefix cached"), rounds)


def throughput(server: Server, options: argparse.Namespace) -> float:
    """Generated tokens a second, prompts included in the time, over two requests a client."""
    prompts = [fresh_prompt(options.prompt) for _ in range(2 * options.clients)]
    start = time.monotonic()
    with ThreadPoolExecutor(options.clients) as pool:
        list(pool.map(lambda prompt: complete(server, prompt, options.generate), prompts))
    return float(len(prompts) * options.generate / (time.monotonic() - start))


def clients(options: argparse.Namespace) -> None:
    context = options.clients * (options.prompt + options.generate + 64)
    peer = (options.llama_server, "-m", options.gguf, "-fa", "on", "-t", options.threads)
    sizes = ("-np", options.clients, "-c", context)
    with serve(options) as ours, serving(*peer, *sizes, ready="/health") as theirs:
        rounds = [
            (throughput(ours, options), throughput(theirs, options))
            for _ in range(1 + options.rounds)
        ]
    report(("tokens/s, Tine", "tokens/s, llama-server"), rounds[1:])


def follow(server: Server, arrivals: list[float], enough: threading.Event) -> None:
    """Notes when each token of one long answer comes."""
    for _ in events(server, fresh_prompt(STREAM_PROMPT), ENDLESS):
        arrivals.append(time.monotonic())
        if enough.is_set():
            return
    sys.exit("a stream reached the end of the context")


def send_prompts(server: Server, length: int) -> tuple[float, float]:
    """Gives the times at which the first was sent and the last was answered."""
    prompts = [fresh_prompt(length) for _ in range(PROMPTS_IN_A_ROUND)]
    with ThreadPoolExecutor(SENDERS) as pool:
        timings = list(pool.map(lambda prompt: complete(server, prompt, SHORT_ANSWER), prompts))
    return min(timing.sent for timing in timings), max(timing.chunks[0] for timing in timings)


def print_waits(name: object, streams: list[list[float]], start: float, end: float) -> None:
    gaps = sorted(
        later - earlier
        for arrivals in streams
        for earlier, later in itertools.pairwise(arrivals)
        if later > start and earlier < end
    )
    marks = (gaps[int(share * (len(gaps) - 1))] for share in (0.5, 0.99, 1))
    print_cells(name, len(gaps), *(f"{1e3 * wait:.1f}" for wait in marks), f"{end - start:.2f}")


def waits(options: argparse.Namespace) -> None:
    """The first round has the server's first long prompt, and all that it has to set up."""
    streams: list[list[float]] = [[] for _ in range(options.clients)]
    enough = threading.Event()
    with serve(options) as server, ThreadPoolExecutor(options.clients) as pool:
        followers = [pool.submit(follow, server, arrivals, enough) for arrivals in streams]

        def await_tokens_after(moment: float) -> None:
            for follower, arrivals in zip(followers, streams, strict=True):
                while not arrivals or arrivals[-1] < moment:
                    with contextlib.suppress(TimeoutError):
                        follower.result(timeout=0.01)

        try:
            await_tokens_after(time.monotonic())
            print_heading("round", "waits", "median, ms", "99%", "longest", "prompts took, s")
            spans = []
            for number in range(1, 1 + options.rounds):
                spans.append(send_prompts(server, options.prompt))
                await_tokens_after(spans[-1][1])
                print_waits(number, streams, *spans[-1])
            print_waits("all", streams, spans[0][0], spans[-1][1])
        finally:
            enough.set()


def main() -> None:
    cases = {"stream": stream, "prefix": prefix, "clients": clients, "waits": waits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("model")
    parser.add_argument("--tine", type=Path, default=BUILD / "tine")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--generate", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-server", type=Path, help="for clients: a native build")
    parser.add_argument("--gguf", type=Path, help="for clients: the same weights")
    parser.add_argument("--threads", type=int, default=2, help="llama-server's; Tine uses all")
    options = parser.parse_args()
    if options.case == "clients" and not (options.llama_server and options.gguf):
        parser.error("clients needs --llama-server and --gguf")
    cases[options.case](options)


if __name__ == "__main__":
    main()
