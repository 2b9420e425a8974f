"""Readable names of single tokens, for tables and figures."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

_REPLACEMENT = "\ufffd"  # what decoding gives for bytes that are only part of a character
_SPACE = "\u2581"  # SentencePiece's spelling of a space


def token_labels(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """Each token's text, with a part of a character shown as its bytes: `<0xE4><0xB8>`.

    Different tokens get different labels. Where two have the same text, their ids are added.
    """
    texts = {token: _text(tokenizer, token) for token in set(tokens)}
    uses = Counter(texts.values())
    return [texts[token] if uses[texts[token]] == 1 else f"{texts[token]} (id {token})" for token in tokens]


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
