"""What the edge methods are timed against: a plain forward pass, and auto-circuit."""

import json
import statistics
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

from benchmarks.timing import timed

_HOME = Path(__file__).parents[1] / ".venv-auto-circuit"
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
def auto_circuit(name="gpt2", device="cpu"):
    """Yields a function that has auto-circuit run a method. Its virtualenv is made on first use."""
    if not (_HOME / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", _HOME], check=True)
        version = torch.__version__.split("+")[0]
        subprocess.run([_HOME / "bin/pip", "install", "--quiet", f"torch=={version}", *_PACKAGES], check=True)
        (_HOME / "installed").touch()
    script, log = Path(__file__).with_name("auto_circuit_peer.py"), _HOME / "log.txt"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [_HOME / "bin/python", script, name, device]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **pipes) as peer:

        def ask(method, task, **options):
            print(
                json.dumps({"method": method, "task": task.to_frame().to_dict("list"), **options}),
                file=peer.stdin,
                flush=True,
            )
            for line in peer.stdout:
                if line.startswith("reply"):
                    return json.loads(line.removeprefix("reply"))
            raise SystemExit(f"auto-circuit stopped. See {log}.")

        yield ask
