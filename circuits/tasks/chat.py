"""One speaker's words in a TalkBank CHAT transcript, as plain sentences. pylangacq parses the format."""

import re
import unicodedata

_NOT_WORDS = re.compile(r"[&*{}].*|xxx|yyy|www|0.*")  # events, other speakers, unclear and omitted words
_GREEK = r"[\u0370-\u03ff\u1f00-\u1fff]"
# Marks that stand inside words. pylangacq leaves parts of them there, or drops the speech between two of them.
_MARKS = re.compile(
    r"↫[^↫\s]*↫"  # a repeated segment, as in ↫b-b↫boy
    r"|[⌈⌉⌊⌋][0-9]?"  # an overlap and its number
    r"|(?<=\S)\$[\w:]+"  # a part of speech, as in cup$n
    r"|•[0-9]+_[0-9]+•"  # timing, as an editor shows it
    r"|[\u02c8\u02cc\u02d0]"  # stress and length, which Unicode counts as letters
    rf"|(?<!{_GREEK})[\u1f29\u03ab](?!{_GREEK})"  # laughter and yawns, which are written as Greek letters
)
_PUNCTUATION = {"‡": ",", "„": ",", ",": ","}


def spoken(transcript: str, speaker: str, verbatim: bool = False) -> str:
    """Codes, events, pauses and timing are dropped, and so are fillers and retraced words unless `verbatim`."""
    try:
        import pylangacq
    except ImportError as error:
        raise ValueError("CHAT files need pylangacq. Install the extra, with pip install '.[chat]'.") from error

    # An utterance whose morphology does not line up would lose its words, so that tier is not read.
    parsed = pylangacq.CHAT.from_strs([_MARKS.sub("", transcript)], strict=False, mor_tier=None, gra_tier=None)
    utterances = [utterance for utterance in parsed.utterances() if utterance.participant]
    if speaker not in (tiers := dict.fromkeys(str(utterance.participant) for utterance in utterances)):
        remedy = f"It has {', '.join(tiers)}: choose one with speaker= (--speaker)" if tiers else "It has no utterances"
        raise ValueError(f"there is no tier *{speaker}. {remedy}, or leave the file out.")
    for utterance in utterances:
        line = (utterance.tiers or {}).get(speaker, "")
        if line.count("[") > line.count("]"):
            raise ValueError(
                f"the utterance {line!r:.80} has a [ without its ], so the words after it would be lost. Close it."
            )
    own = (
        (utterance.audible or "").split() if verbatim else [token.word for token in utterance.tokens or ()]
        for utterance in utterances
        if utterance.participant == speaker
    )
    return " ".join(filter(None, map(_sentence, own)))


def _sentence(tokens: list[str]) -> str:
    text = " ".join(_PUNCTUATION.get(token) or _word(token) for token in tokens)
    text = re.sub(r"(\s*,)+", ",", " ".join(text.split())).strip(", ")
    return text and text + (tokens[-1][-1] if tokens[-1].endswith(("?", "!")) else ".")


def _word(token: str) -> str:
    """Without marks of length, pitch and voice. Compounds come apart."""
    token = "" if _NOT_WORDS.fullmatch(token) else re.sub(r"[+_]", " ", token)
    word = "".join(char for char in token if char in "'\u2019- " or unicodedata.category(char)[0] in "LMN")
    return word if any(map(str.isalnum, word)) else ""
