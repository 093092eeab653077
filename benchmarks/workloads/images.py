"""Time the first token after a screenshot, and decode after it and after as many text tokens.

python benchmarks/workloads/images.py --llama-server llama.cpp/build/bin/llama-server

Without -m, it writes random-weight files with the shapes of Qwen3.8-27B and its projector. Every request has a new
picture, so no cache helps. Each figure is a median, and the first token is timed by the client.
"""

import argparse
import base64
import io
import json
import random
import shlex
import shutil
import statistics
import string
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

sys.path.insert(0, str(Path(__file__).parents[1]))

from compare import LLAMA, TANDEM, exit_on_signals, server
from shaped_gguf import write

from tandem.cluster.cli.bench import BenchError

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_LLAMA_ON_GPU = ["-ngl", "99", "-fa", "on", "-b", "2048", "-ub", "2048", "--backend-sampling"]


def screenshot(width: int, height: int, rng: random.Random) -> str:
    """Return the data URL of a PNG with lines of text, as an editor shows them."""
    image = Image.new("RGB", (width, height), (30, 30, 30))
    draw = ImageDraw.Draw(image)
    for top in range(0, height, 18):
        line = "".join(rng.choices(string.ascii_letters + " " * 12, k=rng.randrange(width // 7)))
        draw.text((10, top), line, tuple(rng.randrange(100, 256) for _ in range(3)), font_size=14)
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def post(url: str, fields: dict[str, Any], tokens: int) -> tuple[float, dict[str, Any]]:
    body = json.dumps(fields | {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}).encode()
    start = time.perf_counter()
    try:
        with _DIRECT.open(urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=1800) as got:
            reply = json.load(got)
    except OSError as error:
        raise BenchError(f"{url} failed: {error}") from None
    return time.perf_counter() - start, reply


def measure(url: str, args: argparse.Namespace) -> dict[str, float]:
    rng, trials = random.Random(0), []

    def chat(content: object, tokens: int) -> tuple[float, dict[str, Any]]:
        return post(f"{url}/v1/chat/completions", {"messages": [{"role": "user", "content": content}]}, tokens)

    def with_image(tokens: int) -> tuple[float, dict[str, Any]]:
        image = {"type": "image_url", "image_url": {"url": screenshot(*args.size, rng)}}
        return chat([image, {"type": "text", "text": "What does this show?"}], tokens)

    def with_text(length: int, tokens: int) -> tuple[float, dict[str, Any]]:
        """Each word is one token. With a projector, llama.cpp takes no prompt of token ids."""
        return chat(" ".join(rng.choices(string.ascii_lowercase, k=length - template_tokens)), tokens)

    template_tokens = chat("a", 1)[1]["usage"]["prompt_tokens"] - 1
    for _ in range(1 + args.trials):  # The first one warms the server up.
        seconds, reply = with_image(1)
        length = reply["usage"]["prompt_tokens"]
        text_seconds, text_reply = with_text(length, 1)
        trials.append(
            {
                "prompt tokens with the image": length,
                "prompt tokens of text": text_reply["usage"]["prompt_tokens"],
                "first token after the image, ms": 1e3 * seconds,
                "first token after text, ms": 1e3 * text_seconds,
                "decode after the image, tokens/s": with_image(args.tokens)[1]["timings"]["predicted_per_second"],
                "decode after text, tokens/s": with_text(length, args.tokens)[1]["timings"]["predicted_per_second"],
            }
        )
    return {name: statistics.median(each[name] for each in trials[1:]) for name in trials[0]}


def commands(args: argparse.Namespace, folder: Path) -> dict[str, list[str]]:
    model, mmproj = args.model or folder / "model.gguf", args.mmproj or folder / "mmproj.gguf"
    if not args.model:
        write("qwen3.8-27b", model, layers=args.layers)
    if not args.mmproj:
        write("qwen3.8-27b-mmproj", mmproj)
    shared = ["-m", str(model), "--mmproj", str(mmproj), "-np", "1", "-c", "8192", "-cram", "0"]
    on_cpu, tandem = args.device == "cpu", [sys.executable, "-P", "-m", "tandem.cluster.cli", "serve"]
    found = {TANDEM: [*tandem, *shared, *["--device", "cpu:0"] * on_cpu, *args.tandem_args]}
    if args.llama_server:
        device = ["-ngl", "0", "--device", "none"] if on_cpu else _LLAMA_ON_GPU
        found[LLAMA] = [args.llama_server, *shared, *device, *args.llama_args]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("-m", "--model", help="a GGUF file")
    add("--mmproj", help="its projector")
    add("--layers", type=int, help="truncate the model that is written without -m")
    add("--llama-server", metavar="BINARY", help="leave it out to time Tandem alone")
    add("--device", choices=("cuda", "cpu"), default="cuda" if shutil.which("nvidia-smi") else "cpu")
    add("--size", type=int, nargs=2, default=(1920, 1080), metavar=("WIDTH", "HEIGHT"))
    add("--tokens", type=int, default=128, help="to decode (default: 128)")
    add("--trials", type=int, default=3)
    add("--tandem-args", type=shlex.split, default=[], metavar="FLAGS", help='more flags: --tandem-args="-md d.gguf"')
    add("--llama-args", type=shlex.split, default=[], metavar="FLAGS", help="the same for llama-server")
    args, first_token = parser.parse_args(), {}
    exit_on_signals()
    with tempfile.TemporaryDirectory() as folder:
        for name, command in commands(args, Path(folder)).items():
            try:
                with server(command, 600) as url:
                    figures = measure(url, args)
            except BenchError as error:
                sys.exit(f"images: {error}")
            *_, first_token[name], _, after_image, after_text = figures.values()
            figures["decode after the image, % of after text"] = 100 * after_image / after_text
            print(name, *(f"  {label:<42}{value:>10.1f}" for label, value in figures.items()), sep="\n", flush=True)
    if LLAMA in first_token:
        print(f"Tandem's first token takes {first_token[TANDEM] / first_token[LLAMA]:.2f} of llama.cpp's time.")


if __name__ == "__main__":
    main()
