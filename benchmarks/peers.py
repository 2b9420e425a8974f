"""What the methods are timed against: a plain forward pass, and other libraries in virtualenvs of their own."""

import json
import statistics
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from benchmarks.timing import timed

_PACKAGES = [
    "auto-circuit==1.0.1",
    "transformer-lens==2.18.0",
    "transformers==4.57.6",
    "pyarrow==21.0.0",
    "attrs",
    "blobfile",
]


def plain_pass(task, name="gpt2", device="cpu"):
    """A function that times the Hugging Face blocks, without unembedding, on the clean prompts as one batch."""
    body, tokenizer = (
        transformers.AutoModel.from_pretrained(name).to(device).eval(),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    texts = list(task.clean)
    if tokenizer.mask_token is None:  # an encoder's tokenizer frames and pads its texts by itself
        tokenizer.pad_token, texts = tokenizer.eos_token, [tokenizer.bos_token + text for text in texts]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)

    @torch.no_grad()
    def seconds(repeats=3):
        return statistics.median(timed(body, **batch, use_cache=False)[0] for _ in range(repeats))

    return seconds


@contextmanager
def peer(name, packages, *arguments):
    """Yields a function that sends a request to another library's script. Its virtualenv is made on first use."""
    home = Path(__file__).parents[1] / f".venv-{name}"
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        version = torch.__version__.split("+")[0]
        subprocess.run([home / "bin/pip", "install", "--quiet", f"torch=={version}", *packages], check=True)
        (home / "installed").touch()
    script, log = Path(__file__).with_name(f"{name.replace('-', '_')}_peer.py"), home / "log.txt"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [home / "bin/python", script, *arguments]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **pipes) as process:

        def ask(**request):
            print(json.dumps(request), file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith("reply"):
                    return json.loads(line.removeprefix("reply"))
            raise SystemExit(f"{name} stopped. See {log}.")

        yield ask


@contextmanager
def auto_circuit(name="gpt2", device="cpu"):
    """Yields a function that has auto-circuit run a method."""
    with peer("auto-circuit", _PACKAGES, name, device) as ask:
        yield lambda method, task, **options: ask(method=method, task=task.to_frame().to_dict("list"), **options)
