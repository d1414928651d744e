"""Turns a text into the terms of a full-text index, and a search into a query for those terms.

SQLite's own prefix search reads every match before it returns the first one, and its tokenizer
takes a whole Chinese or Thai sentence for one word. So the terms are made here:

- A word gives each of its prefixes. SQLite then stems them, so that "painting" also finds "paint".
- A run of characters in a script without spaces gives each character and each adjacent pair. The
  pairs stay in order, so that a phrase of pairs matches exactly the same run of characters.
"""

import re
import unicodedata
from collections.abc import Iterator
from hashlib import blake2b
from itertools import groupby, pairwise

MAX_PREFIX_LENGTH = 20  # A longer word of a search matches only the whole word.

# Thai, Lao, Tibetan, Myanmar, Hangul, Khmer, kana, Han and Yi. Korean has spaces, but it joins
# nouns and particles into one word.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3005-\u31ff\u3400-\ua4cf\uac00-\ud7ff"
    "\uf900-\ufaff\U00020000-\U0003ffff]"
)
_LATIN_ACCENTS = re.compile("(?<=[a-z])[\u0300-\u036f]+")


def _runs(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each word or run of characters, and whether its script is written without spaces."""

    def is_unspaced(character: str) -> bool | None:
        is_in_word = unicodedata.category(character)[0] in "LNM"
        return bool(_UNSPACED.match(character)) if is_in_word else None

    plain = _LATIN_ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    for unspaced, characters in groupby(unicodedata.normalize("NFC", plain), is_unspaced):
        if unspaced is not None:
            yield "".join(characters), unspaced


def _term(text: str) -> str:
    """Hash what is not ASCII, because SQLite would split a word at some vowel signs."""
    return text if text.isascii() else f"0{blake2b(text.encode(), digest_size=6).hexdigest()}0"


def _pairs(run: str) -> list[str]:
    return [_term(first + second) for first, second in pairwise(run)]


def indexed(text: str) -> str:
    """Return what a full-text index must store for `text`."""
    in_order: list[str] = []
    others: set[str] = set()
    for run, unspaced in _runs(text):
        if unspaced:
            # The last character keeps a phrase from continuing into the next run.
            in_order += [*_pairs(run), _term(run[-1])]
            others.update(run)
        else:
            others.add(run)
            others.update(run[:end] for end in range(1, min(len(run), MAX_PREFIX_LENGTH + 1)))
    return " ".join([*in_order, *sorted(map(_term, others))])


def query(search: str) -> str:
    """Return the query for texts with all the words of `search`. No word is read as an operator."""
    phrases = [(unspaced and _pairs(run)) or [_term(run)] for run, unspaced in _runs(search)]
    return " ".join(f'"{" ".join(phrase)}"' for phrase in phrases or [[]])
