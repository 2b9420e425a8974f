"""Perplexity over a sliding window."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import pandas as pd

from circuits.evals.running import Options, TextRun
from circuits.files import PathLike, read_text
from circuits.results import Evaluation
from circuits.tasks.texts import checked_window, starts_with_bos, tokenized, windows
from interventions.core.errors import check_count
from interventions.model import Model


def perplexity(
    model: Model,
    texts: Iterable[str] | str | None = None,
    *,
    path: PathLike | None = None,
    window: int | None = None,
    stride: int | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """The exponential of the mean negative log-probability of a token, on `texts`, a file, or WikiText's test text.

    The `window` is by default the model's context, up to 2,048 tokens, and moves on by `stride`, by default half of
    it. Every token is scored once, and an item is a window. By default WikiText is the raw text, and every window
    starts with a BOS. Under published scoring there is no BOS, and WikiText is the version with `<unk>`.
    """
    run, window = TextRun("Perplexity", model, **options), checked_window(model, window)
    stride, bos = window // 2 if stride is None else stride, run.scoring == "summed"
    check_count("stride", stride, window)
    if texts is None:
        (file,) = run.files(path, "wikitext", "wiki.test.raw" if bos else "wiki.test.tokens")
        texts = read_text(file).replace("\r\n", "\n")
    elif path is not None:
        raise ValueError("Give texts or a path, not both.")
    documents = texts if isinstance(texts, str) or hasattr(texts, "__len__") else list(texts)

    def evaluate(run: TextRun) -> Evaluation:
        has_bos = starts_with_bos(run.model, bos)
        rows = enumerate(tokenized(run.model, documents, has_bos))
        cut = [(text, *part) for text, row in rows for part in enumerate(windows(row, has_bos, window, stride))]
        owners, numbers, passages = zip(*(cut[index] for index in run.chosen(len(cut))), strict=True)
        items = pd.DataFrame({"text": owners, "window": numbers, "tokens": [passage.scored for passage in passages]})
        by_text = len(set(owners)) >= 20  # fewer are too few to resample
        return run.result(
            items,
            {"nll": -run.log_probabilities(passages) / items["tokens"].to_numpy()},
            items["tokens"],
            owners if by_text else np.arange(len(items)),
            passages,
            window=window,
            stride=int(stride),
            resampled="texts" if by_text else "windows",
        )

    return run.compared(evaluate)
