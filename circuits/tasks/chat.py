"""One speaker's words in a TalkBank CHAT transcript, as plain sentences. pylangacq parses the format."""

import re
import unicodedata

_NOT_WORDS = re.compile(r"[&*{}].*|xxx|yyy|www|0.*|[0-9]")  # events, other speakers, omissions, numbers of overlaps
_PUNCTUATION = {"‡": ",", "„": ",", ",": ","}


def spoken(transcript: str, speaker: str, verbatim: bool = False) -> str:
    """Codes, events, pauses and timing are dropped, and so are fillers and retraced words unless `verbatim`."""
    try:
        import pylangacq
    except ImportError as error:
        raise ValueError("CHAT files need pylangacq. Install the extra, with pip install '.[chat]'.") from error

    # An utterance whose morphology does not line up would lose its words, so that tier is not read.
    parsed = pylangacq.CHAT.from_strs([transcript], strict=False, mor_tier=None, gra_tier=None)
    utterances = [utterance for utterance in parsed.utterances() if utterance.participant]
    if speaker not in (tiers := dict.fromkeys(str(utterance.participant) for utterance in utterances)):
        remedy = f"It has {', '.join(tiers)}: choose one with speaker= (--speaker)" if tiers else "It has no utterances"
        raise ValueError(f"there is no tier *{speaker}. {remedy}, or leave the file out.")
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
    """Without repeated segments and marks of stress, length and pitch. Compounds come apart."""
    token = "" if _NOT_WORDS.fullmatch(token) else re.sub(r"[+_]", " ", re.sub(r"↫[^↫]*↫", "", token))
    word = "".join(char for char in token if char in "'\u2019- " or unicodedata.category(char)[0] in "LMN")
    return word if any(map(str.isalnum, word)) else ""
