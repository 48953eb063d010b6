"""Which option a reply picks, as a person would read it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

MARKUP = re.compile(r"\\(?:text|math)\w*|\\[()\[\]]|[*`$\"“”]|</\w+>")
# "A mill" and "I think" are words, where "A is right" and "A because" are letters.
WORD = r"[AI](?:'\w| +(?!(?:is|was|seems|would|because|since|as|and|or|but)\b)[a-z])"
CAPITAL = rf"(?a:\b)(?!{WORD})[A-Z](?a:\b)(?![-+#'.]\w)"
LETTER = rf"{CAPITAL}|(?<![\w'.])[a-z](?=[)\]}}]|\.?$|\.\s)"

# What stands before an option in its clause, and what follows it.
GAP = r"(?:[\W_]|\b(?:option|choice|letter|most|probably|likely|clearly|therefore)\b)*$"
OPENS = re.compile(GAP, re.I)
DECLARES = re.compile(
    r"(\b(answer|(correct|right|best|final|my) (option|choice|letter|one))\b"
    r"(.* (is|(would|must|to) be))?"
    rf"|\b(choose|pick|select|go with|I'd say|I would say)|boxed|答案[是为]?|选择?){GAP}",
    re.I,
)
INTRODUCES = re.compile(rf"(\b(is|is in|therefore|hence)|'s){GAP}", re.I)
HEADS = re.compile(rf":\s*\n{GAP}", re.I)
DOUBTS = re.compile(
    r"n't|\b(not|never|none|neither|nor|rather than|incorrect|wrong|rul\w+ out|eliminat\w+"
    r"|(might|may|could)(?! be\b)|if|unless|whether|suppose|tempt\w+|at first|initially"
    r"|(?<!\bI )(?<!\bwe )(thought|(think|believe|argue|assume|claim)s?))\b",
    re.I,
)
# In "the claim that is not true is B", nothing is doubted.
DESCRIBES = re.compile(rf"\b\w+ (that|which|who) (?!the|it).* is{GAP}", re.I)
ENDS_LABEL = re.compile(r"[)\]}）]|'?([.:,。]| *$| *\n| +[-–—(]| because)")
APPROVES = re.compile(r"\W? (is|seems) (the )?(correct|right|best|answer)", re.I)
REJECTS = re.compile(r"\W?(\?| (is|was|seems) ?(n't|not|incorrect|wrong)|,? but \S+( is)? not)")
JOINS = r"\)?(,? or |,? and |, ?|/)\(?"
PRECEDES_ANOTHER = re.compile(rf"{JOINS}{CAPITAL}(?!\)? (is|are))")
FOLLOWS_ANOTHER = re.compile(rf"{CAPITAL}{JOINS}$")
LISTS = re.compile(r"\W+\w.*\n\W*(Option )?B ?[-.):]", re.S)
CONCLUDES = re.compile(
    r"\b(final|wait|actually|correct\w*|reconsider\w*|mistake|therefore|thus|so|boxed)\b", re.I
)
QUOTED, NAMED, INTRODUCED, STATED = range(4)


def read_choice(reply: str, options: Sequence[str]) -> str | None:
    """The letter of the option. None if the reply picks none, or several."""
    # A base model goes on to set itself further questions.
    reply = re.split(r"\n\s*(?:Question|Q)[ \d]*:", _bare(reply))[0]
    mentions = list(_mentions(reply, options))
    firmest = max((firmness for firmness, _, _ in mentions), default=None)
    chosen, since = None, 0
    for firmness, letter, end in mentions:
        if firmness != firmest:
            continue
        # A second answer replaces the first only if the reply says that it does.
        revised = firmness >= INTRODUCED and CONCLUDES.search(reply, since, end)
        if chosen not in (None, letter) and not revised:
            return None
        chosen, since = letter, end
    return chosen


def _mentions(reply: str, options: Sequence[str]) -> Iterator[tuple[int, str, int]]:
    """Each option that is put forward, by its letter or its text: how firmly, and up to where."""
    letters = ascii_uppercase[: len(options)]
    texts = [_bare(option).removesuffix(".").lower() for option in options]
    spelled = sorted((text for text in texts if len(text) > 1 or text.isdigit()), key=len)
    quoted = "|".join(map(re.escape, reversed(spelled))) or "(?!)"
    for found in re.finditer(rf"(?<![\w.-])((?i:{quoted}))(?!\w|[.,]\d)|{LETTER}", reply):
        text, before, after = found[0], reply[: found.start()], reply[found.end() :]
        letter = letters[texts.index(text.lower())] if text.lower() in spelled else text.upper()
        clause = re.split(r"[.!?;]\s|\b(?:so|but|thus)\b|, the\b|\n(?=.*\w{7})", before[-200:])[-1]
        doubted = DOUBTS.search(DESCRIBES.sub("", clause)) or REJECTS.match(after)
        if doubted or letter not in letters:
            continue
        if PRECEDES_ANOTHER.match(after) or FOLLOWS_ANOTHER.search(clause):
            continue
        labels = ENDS_LABEL.match(after) and not LISTS.match(after)
        if DECLARES.search(clause) or APPROVES.match(after) or (labels and OPENS.match(before)):
            yield STATED, letter, found.end()
        elif found[1] and "\n" not in before:
            yield QUOTED, letter, found.end()
        elif not found[1] and text.isupper():
            introduced = INTRODUCES.search(clause) or (labels and HEADS.search(clause))
            yield INTRODUCED if introduced else NAMED, letter, found.end()


def _bare(text: str) -> str:
    return MARKUP.sub("", unicodedata.normalize("NFC", text)).replace("\xa0", " ").strip()
