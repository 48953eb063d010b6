"""Which option a reply picks, as a person would read it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

MARKUP = re.compile(
    r"\\(?:text|math)\w*|\\[()\[\]]|[*`$\"“”]|</\w+>|\b_+(?=[A-Z]_)|(?<=_[A-Z])_+\b"
)
# Curly apostrophes, hard spaces and full-width letters, as their plain forms.
PLAIN = {ord("’"): "'", 0xA0: " "} | {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
# Chinese and Japanese put no space around an option's text.
SPACED = r"[^\W\u3040-\u9fff]"
# "A mill" and "I think" are words, where "A is right" and "A because" are letters.
WORD = r"[AI](?:'\w| +(?!(?:is|was|seems|would|because|since|as|and|or|but)\b)[a-z])"
CAPITAL = rf"(?a:\b)(?<![A-Z][-–.])(?!{WORD})[A-Z](?a:\b)(?![-–+#']\w|\.\w\b)"
LETTER = rf"{CAPITAL}|(?<![\w'.])[a-z](?=[)\]}}]|\.?$|\.\s)"
CLAUSES = re.compile(
    r"[.!?;]\s|\b(?=so\b|thus\b)|\b(?:but|[Hh]owever)\b|\n(?=.*\w{7})|。"
    r"|,(?= (?:the|my|I would|I'd)\b|[\u4e00-\u9fff])"
)

# What stands before an option in its clause, and what follows it.
GAP = r"(?:[\W_]|\b(?:option|choice|letter|most|probably|likely|clearly|therefore)\b)*$"
OPENS = re.compile(GAP, re.I)
DECLARES = re.compile(
    r"(\b(answer|(correct|right|best|final|my) (option|choice|letter|one))\b"
    r"(.* (is|(would|must|to) be))?"
    rf"|\b(choose|pick|select|go with|I'd say|I would say)|boxed|答案[是为]?|选择?){GAP}",
    re.I,
)
SUPPOSES = re.compile(rf"\bwould be{GAP}", re.I)
INTRODUCES = re.compile(rf"(\b(is|is in|therefore|hence)|'s|是){GAP}", re.I)
HEADS = re.compile(rf"(:\s*\n|\bso|\bthus){GAP}", re.I)
RETRACTION = r"wait(?!\()|actually|sorry|my mistake|I was wrong|I meant?|second thoughts?"
RETRACTS = re.compile(rf"\b({RETRACTION})(\W+no)?(\W+it('s| is| should be))?{GAP}", re.I)
DOUBTS = re.compile(
    r"n't|不是|\b((can)?not|no mention|never|none|neither|nor|rather than|incorrect|wrong"
    r"|rul\w+ out|eliminat\w+|(might|may|could)(?! be\b)|if|unless|whether|suppose|tempt\w+"
    r"|at first|initially"
    r"|(?<!\bI )(?<!\bwe )(thought(?!s?,)|(think|believe|argue|assume|claim)s?))\b",
    re.I,
)
# In "the claim that is not true is B", nothing is doubted.
DESCRIBES = re.compile(rf"\b\w+ (that|which|who) (?!the|it).* is{GAP}", re.I)
ENDS_LABEL = re.compile(r"[)\]}]|'?([.:,。]| *$| *\n| +[-–—(]| because)")
APPROVES = re.compile(
    r"\W?( (is|seems) (the )?(correct|right|best|answer)| correct\.|是?正确)", re.I
)
REJECTS = re.compile(
    r"\W?(( \w+)?\?|不对|不正确|,? but \S+( is)? not|(\W+(wait|no))+\W+that('s| is) wrong"
    r"| (is|was|seems) ?(n't|not|incorrect|wrong|ruled out|tempting|unlikely))",
    re.I,
)
JOINS = r"\)?(,? or (maybe |perhaps |possibly )?|,? and |, ?|/)\(?"
# In "B, and A and C are wrong", the other letters start a clause of their own.
PRECEDES_ANOTHER = re.compile(rf"(?!\)?, and [^.\n]* are ){JOINS}{CAPITAL}(?!\)? is)")
FOLLOWS_ANOTHER = re.compile(rf"{CAPITAL}{JOINS}$")
LISTS = re.compile(r"\W+\w.*\n\W*(Option )?B ?[-.):]", re.S)
CONCLUDES = re.compile(
    rf"\b({RETRACTION}|mistake|final|correct\w*|reconsider\w*|therefore|thus|so|boxed)\b", re.I
)
QUOTED, NAMED, INTRODUCED, SUPPOSED, STATED = range(5)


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
    texts = [_bare(option).removesuffix(".") for option in options]
    spelled = [
        pair for pair in zip(letters, texts, strict=True) if pair[1][1:] or pair[1].isdigit()
    ]
    spelled.sort(key=lambda pair: -len(pair[1]))
    quoted = "|".join(f"(?P<{letter}>{re.escape(text)})" for letter, text in spelled) or "(?!)"
    pattern = rf"(?<!{SPACED}|[.-])(?i:{quoted})(?!{SPACED}|[.,]\d)|{LETTER}"
    for found in re.finditer(pattern, reply):
        text, before, after = found[0], reply[: found.start()], reply[found.end() :]
        letter = found.lastgroup or text.upper()
        clause, retracts = CLAUSES.split(before[-200:])[-1], RETRACTS.search(before[-200:])
        afresh = retracts or (clause.endswith(", ") and APPROVES.match(after))
        doubted = not afresh and DOUBTS.search(DESCRIBES.sub("", clause))
        if doubted or REJECTS.match(after) or letter not in letters:
            continue
        if PRECEDES_ANOTHER.match(after) or FOLLOWS_ANOTHER.search(clause):
            continue
        labels = ENDS_LABEL.match(after) and not LISTS.match(after)
        if DECLARES.search(clause) or APPROVES.match(after):
            yield SUPPOSED if SUPPOSES.search(clause) else STATED, letter, found.end()
        elif labels and (retracts or OPENS.match(before)):
            yield STATED, letter, found.end()
        elif found.lastgroup and "\n" not in before:
            yield QUOTED, letter, found.end()
        elif not found.lastgroup and text.isupper():
            introduced = INTRODUCES.search(clause) or (labels and HEADS.search(clause))
            yield INTRODUCED if introduced else NAMED, letter, found.end()


def _bare(text: str) -> str:
    return MARKUP.sub("", unicodedata.normalize("NFC", text).translate(PLAIN)).strip()
