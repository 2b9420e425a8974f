"""Prompts as one model's tokens: exactly one BOS or none, no padding, and answers as they follow a prompt."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from circuits.tasks.cells import Span
from interventions.core.errors import UnsupportedModel, unknown
from interventions.core.padding import find_padding
from interventions.core.rows import Tokens
from interventions.model import Model, is_headless, name_of, shape_of
from interventions.model.anatomy.outline import bos_id

# How a task spells these for any encoder.
MASK, SEPARATOR = "[MASK]", "[SEP]"
_REPLACEMENT = "\ufffd"  # what decoding gives for bytes that are only part of a character
_SPACE = "\u2581"  # SentencePiece's spelling of a space
_EXACTLY = "give each prompt's ids without padding, or give the prompts as text."


class Tokenizer:
    """A model's tokenizer, whatever it adds or pads by default."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.continuation = cache(self._continuation)

    def _call(self, texts: list, **options: bool) -> dict[str, list]:
        if self._model.tokenizer is None:
            raise ValueError(f"{name_of(self._model)} has no tokenizer. Give prompts and answers as token ids.")
        return self._model.tokenizer(texts, **{"add_special_tokens": False, "verbose": False, **options})

    def plain(self, text: str) -> Tokens:
        return tuple(self._call([text])["input_ids"][0])

    def _continuation(self, answer: str | int) -> Tokens:
        """The tokens of text that follows other text. Some tokenizers would give it a space if it stood alone."""
        if not isinstance(answer, str):
            return (answer,)
        anchor, both = self.plain("\n"), self.plain(f"\n{answer}")
        return both[len(anchor) :] if both[: len(anchor)] == anchor and len(both) > len(anchor) else self.plain(answer)

    def prompts(self, prompts: Sequence[str | list[int]], bos: bool, spans: bool) -> list[tuple[Tokens, list[Span]]]:
        """Each prompt's tokens, and if `spans`, the characters that each token covers."""
        texts = list({prompt for prompt in prompts if isinstance(prompt, str)})
        known = dict(zip(texts, self._texts(texts, bos, spans), strict=True)) if texts else {}
        return [
            known[prompt] if isinstance(prompt, str) else (tuple(prompt), [(i, i + 1) for i in range(len(prompt))])
            for prompt in prompts
        ]

    def _texts(self, texts: list[str], bos: bool, spans: bool) -> Iterator[tuple[Tokens, list[Span]]]:
        encoded = self._call(texts, return_offsets_mapping=spans)
        if spans and "offset_mapping" not in encoded:
            raise ValueError("Slots need a tokenizer that reports offsets. Load the model's fast tokenizer.")
        start = bos_id(self._model.tokenizer) if bos else None
        for index, tokens in enumerate(encoded["input_ids"]):
            covered = encoded["offset_mapping"][index] if spans else []
            if start is not None:
                written = next((i for i, token in enumerate(tokens) if token != start), len(tokens))
                tokens, covered = [start, *tokens[written:]], [(0, 0), *covered[written:]]
            yield tuple(tokens), covered

    def landmarks(self, tokens: Tokens) -> dict[str, range]:
        """The slots that a prompt has by its form alone. In an encoder, `last` is the token that is read."""
        return {}

    def bos(self) -> int:
        token = bos_id(self._model.tokenizer)
        if token is None:
            raise ValueError(f"The tokenizer of {name_of(self._model)} has no BOS token. Pass bos=False.")
        return token

    def show(self, tokens: Tokens) -> str:
        """The first tokens, for an error message."""
        shown = token_labels(self._model.tokenizer, tokens[:24])
        return "|".join(shown) + ("|..." if len(tokens) > len(shown) else "")


class EncoderTokenizer(Tokenizer):
    """Prompts keep the encoder's own special tokens. An answer is one word piece, or a classifier's label."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._labels = shape_of(model).labels
        check_framing(model)
        if is_headless(model):
            raise UnsupportedModel(
                f"{name_of(model)} was saved without its masked-word head, so its logits are random. Measure its "
                "sinks, fine-tune it, or give it a head with circuits.Classifier."
            )

    def _continuation(self, answer: str | int) -> Tokens:
        if self._labels:
            names = [label.strip().casefold() for label in self._labels]
            if isinstance(answer, str) and answer.strip().casefold() in names:
                return (names.index(answer.strip().casefold()),)
            if isinstance(answer, str) or answer >= len(names):
                raise unknown("label", answer, self._labels, f", or a number from 0 to {len(names) - 1}")
            return (answer,)
        tokens = super()._continuation(answer)
        if len(tokens) > 1 or tokens == (self._model.tokenizer.unk_token_id,):
            raise ValueError(
                f"The answer {answer!r} is {self.show(tokens)} in {name_of(self._model)}, but a {MASK} stands for "
                "one known token. Choose another word."
            )
        return tokens

    def _texts(self, texts: list[str], bos: bool, spans: bool) -> Iterator[tuple[Tokens, list[Span]]]:
        mask = self._model.tokenizer.mask_token or MASK
        if spans and len(mask) != len(MASK):
            raise ValueError(f"Slots cannot be used with the mask token {mask!r}. Give plain prompts.")
        for text in texts:
            text = text.replace(MASK, mask)
            text += "" if self._labels or mask in text else f" {mask}"
            first, paired, second = text.partition(SEPARATOR)
            parts = (first.rstrip(), second.lstrip()) if paired else text
            encoded: Any = self._call([parts], add_special_tokens=True, return_offsets_mapping=spans)
            covered = []
            if spans:  # those of the second text count from its own start
                starts = [(len(text) - len(parts[1])) * (part == 1) for part in encoded.sequence_ids(0)]
                covered = [(a + at, b + at) for (a, b), at in zip(encoded["offset_mapping"][0], starts, strict=True)]
            yield tuple(encoded["input_ids"][0]), covered

    def landmarks(self, tokens: Tokens) -> dict[str, range]:
        tokenizer = self._model.tokenizer
        read = [0] if self._labels else [pos for pos, token in enumerate(tokens) if token == tokenizer.mask_token_id]
        if len(read) != 1:
            raise ValueError(f"{self.show(tokens)} has {len(read)} masks. Give each prompt one {MASK}.")
        found = {"last": range(read[0], read[0] + 1)}
        separators = [pos for pos, token in enumerate(tokens[:-1]) if token == tokenizer.sep_token_id]
        if separators:
            found |= {"text_a": range(1, separators[0]), "text_b": range(separators[-1] + 1, len(tokens) - 1)}
        return found


def check_framing(model: Model) -> None:
    """Raise unless an encoder's tokenizer puts its start token before a text."""
    tokenizer = model.tokenizer
    if tokenizer is None or tokenizer("a")["input_ids"][0] != tokenizer.cls_token_id:
        raise ValueError(f"{name_of(model)} has no tokenizer that adds its start token. Load it with circuits.load.")


def tokenizer_for(model: Model) -> Tokenizer:
    return Tokenizer(model) if shape_of(model).causal else EncoderTokenizer(model)


def token_labels(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """Each token's text, with a part of a character shown as its bytes: `<0xE4><0xB8>`.

    Different tokens get different labels. Where two have the same text, their ids are added.
    """
    texts = {token: _text(tokenizer, token) for token in set(tokens)}
    uses = Counter(texts.values())
    return [texts[token] if uses[texts[token]] == 1 else f"{texts[token]} (id {token})" for token in tokens]


def visible(text: str) -> str:
    """The text with line breaks and other unprintable characters spelled out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def output_labels(model: Model, outputs: Sequence[int]) -> list[str]:
    """What the logits at these indices stand for: tokens, or a classifier's labels."""
    classes = shape_of(model).labels
    return [classes[index] for index in outputs] if classes else token_labels(model.tokenizer, outputs)


def _text(tokenizer: Any, token: int) -> str:
    if tokenizer is None or token >= len(tokenizer):  # many models have more embeddings than tokens
        return str(token)
    piece = tokenizer.convert_ids_to_tokens(token)
    text = str(tokenizer.decode([token], clean_up_tokenization_spaces=False))
    if piece.startswith(_SPACE):  # decoding drops the first space of a text
        return str(piece.replace(_SPACE, " "))
    if _REPLACEMENT in text:
        return _with_bytes(piece)
    return text or str(piece)


def _with_bytes(piece: str) -> str:
    """A byte-level BPE spells each byte as one character. SentencePiece's `<0xE4>` comes through unchanged."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    if not set(piece) <= set(byte_of):
        return piece
    # A byte that is no whole character is decoded as the code point 0xDC00 + byte.
    text = bytes(byte_of[character] for character in piece).decode("utf-8", "surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda found: f"<0x{ord(found[0]) - 0xDC00:02X}>", text)


class Unpadded(NamedTuple):
    """The positions of a prompt's real tokens, and the reason if the ids leave them in doubt."""

    kept: range
    doubt: str | None


class IdBatch(NamedTuple):
    """Rows of ids of one length, which may be padded. In an array, even a single final padding token may be padding."""

    rows: list[Tokens]
    is_array: bool


def id_batches(*columns: tuple[object, Sequence[Any]]) -> list[IdBatch]:
    """The columns whose ids have one length. Each column comes as the user gave it, and as a list of prompts."""
    batches = []
    for given, prompts in columns:
        rows = [tuple(prompt) for prompt in prompts if not isinstance(prompt, str)]
        if len({len(row) for row in rows}) == 1:
            batches.append(IdBatch(rows, getattr(given, "ndim", None) == 2))
    return batches


def unpadded(prompts: Sequence[str | list[int]], tokenizer: Any, batches: Sequence[IdBatch]) -> dict[int, Unpadded]:
    """An entry for each prompt that is ids, by its index. Ids that come from none of `batches` are read one by one."""
    rows = {index: tuple(prompt) for index, prompt in enumerate(prompts) if not isinstance(prompt, str)}
    if tokenizer is None or not rows:
        return {}
    distinct = set(rows.values())
    origins = [batch for batch in batches if distinct <= set(batch.rows)]
    known: dict[Tokens, Unpadded] = {}
    for batch in origins[:1] or [IdBatch([row], False) for row in distinct]:
        padding = find_padding(torch.tensor(batch.rows, device="cpu"), tokenizer)
        starts = padding.real.long().argmax(1).tolist()
        lengths = padding.real.sum(1).tolist()
        # A row without padding shows what the prompts' ends are like. If there is none, only a rule decides.
        guessed = ((padding.could_be_eos | padding.could_be_bos) & ~padding.real.all(1).any()).tolist()
        for row, start, length, is_guess in zip(batch.rows, starts, lengths, guessed, strict=True):
            doubt = _doubt(row[start : start + length], is_guess, tokenizer, batch.is_array)
            known[row] = Unpadded(range(start, start + length), doubt)
    return {index: known[row] for index, row in rows.items()}


def _doubt(real: Tokens, is_guess: bool, tokenizer: Any, from_array: bool) -> str | None:
    pad = tokenizer.pad_token_id
    if is_guess:
        return (
            f"its ids start or end with {tokenizer.pad_token} ({pad}), which would be left out as padding, though this "
            f"tokenizer also starts or ends texts with that token. To be sure of what is kept, {_EXACTLY}"
        )
    if from_array and len(real) > 1 and real[-1] == pad:
        return (
            f"its ids end with one {tokenizer.pad_token} ({pad}), which would be kept as a real EOS. If it is padding, "
            f"{_EXACTLY}"
        )
    for first, second in (real[:2], real[-2:]) if len(real) > 2 else ():
        if first == second and first in (0, tokenizer.eos_token_id):  # what people often pad with
            return (
                f"its ids start or end with a run of {first}, which would be kept because this tokenizer's padding "
                f"token is {pad}. If the run is padding, {_EXACTLY}"
            )
    return None
