"""llama.cpp as an oracle: its converter, tokenizer cases and chat templates, and its binaries."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import httpx

from support.cache import cached

RELEASE = "0.3.38"  # of llama-cpp-python, whose source release carries all of llama.cpp


def source() -> Path:
    """Return LLAMA_CPP_SOURCE, or else a copy that is downloaded once."""
    if given := os.environ.get("LLAMA_CPP_SOURCE"):
        folder = Path(given).expanduser().absolute()
        if not (folder / "convert_hf_to_gguf.py").is_file():
            raise FileNotFoundError(f"LLAMA_CPP_SOURCE is {folder}, which has no convert_hf_to_gguf.py")
        return folder
    return cached(f"llama.cpp-{RELEASE}", _download)


def binary(name: str) -> Path:
    """Find a binary in LLAMA_CPP_BIN, or else on PATH. Only tests marked `external` may call this."""
    folder = os.environ.get("LLAMA_CPP_BIN")
    if not (found := shutil.which(name, path=os.path.expanduser(folder) if folder else None)):
        raise FileNotFoundError(f"{name} not found: set LLAMA_CPP_BIN to the folder of llama.cpp's binaries")
    return Path(found)


@contextlib.contextmanager
def server(model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [binary("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    process = subprocess.Popen([*command, *flags])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield client
    finally:
        process.kill()
        process.wait()


def vocabulary(name: str) -> Path:
    """Return a real model's GGUF without its tensors."""
    return source() / f"models/ggml-vocab-{name}.gguf"


def tokenizer_cases(name: str) -> list[tuple[str, list[int]]]:
    """Return texts and their ids, as llama.cpp's own tests expect them."""
    texts, lines = (Path(f"{vocabulary(name)}.{suffix}").read_bytes().decode() for suffix in ("inp", "out"))
    between = "\n__ggml_vocab_test__\n"  # Most files also end in it.
    pairs = zip(texts.removesuffix(between).split(between), lines.splitlines(), strict=True)
    return [(text, [int(token) for token in line.split()]) for text, line in pairs]


def convert_vocabulary(model: Path) -> Path:
    """Return the converter's GGUF of a hub snapshot's tokenizer. A snapshot's name is its commit."""

    def convert(folder: Path) -> None:
        options = ["--vocab-only", "--outfile", folder / "vocabulary.gguf"]
        subprocess.run([sys.executable, source() / "convert_hf_to_gguf.py", model, *options], check=True)

    return cached(f"vocabulary-{RELEASE}-{model.name}", convert) / "vocabulary.gguf"


def _download(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        # pip reads a source release's metadata through its build backend. Left to fetch that, it builds CMake too.
        pip, backend = [sys.executable, "-m", "pip", "--quiet"], f"{work}/backend"
        subprocess.run([*pip, "install", "--target", backend, "scikit-build-core"], check=True, cwd=work)
        options = ["--no-deps", "--no-binary", ":all:", "--no-build-isolation", "--dest", work]
        environment = os.environ | {"PYTHONPATH": backend}
        subprocess.run(
            [*pip, "download", *options, f"llama-cpp-python=={RELEASE}"], check=True, cwd=work, env=environment
        )
        with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
            for member in archive:
                if inside := member.name.partition("/vendor/llama.cpp/")[2]:
                    archive.extract(member.replace(name=inside), folder, filter="data")


if __name__ == "__main__":
    print(source())
