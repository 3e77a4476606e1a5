"""Times `tine serve`: streams beside `tine bench`, a cached prefix, or clients beside llama-server.

Prompts are seeded token ids, so a bare config.json will do for MODEL.
"""

import argparse
import contextlib
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from programs import BUILD, run_json
from servers import Server, complete, serving

PLAIN_IDS = range(1000, 30000)  # in most vocabularies, and no control tokens
PROMPTS = random.Random(0)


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


def main() -> None:
    cases = {"stream": stream, "prefix": prefix, "clients": clients}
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
