"""The three steps of grading free text: take a part of the reply, normalise it, measure it."""

import re
import string
import unicodedata
from collections import Counter
from difflib import SequenceMatcher
from functools import partial
from itertools import combinations

ARTICLES = re.compile(r"\b(a|an|the)\b")
# Chinese and Japanese have no spaces, so each of their characters counts as a token.
UNSPACED = re.compile("([\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff])")
CHINESE_MARKS = re.compile(r"[\s！-／：-＠［-｀｛-､、-〃》-】〔-〟〰〾〿–—‘’‛-‟…‧﹏]")
# The marks that make 1.5, 1/5, -5, .5, <= 5, 1e-5, C++ and O- answers of their own.
MEANINGFUL = (
    r"(?<=\d)\W(?=\d)|(?<![\w.])([-.]{1,2}|[<>]=?)(?=-?[$€£¥]?\d)"
    r"|(?<=\de)-(?=\d)|(?<=\b[a-z])[-+#]+(?!\w)"
)


def first_line(text: str) -> str:
    return text.lstrip("\n").partition("\n")[0]


def first_line_of_code(text: str) -> str:
    lines = text.lstrip("\n").split("\n")
    return next((line for line in lines if not re.search("`|#|//", line)), "")


def first_match(pattern: str, text: str) -> str | None:
    return found[0] if (found := re.search(pattern, text)) else None


def plain(text: str) -> str:
    """An accent is one character or two, depending on the program that saved it."""
    return unicodedata.normalize("NFC", text).lower()


def squad_words(text: str) -> str:
    return " ".join(ARTICLES.sub(" ", _without_punctuation(text)).split())


def ascii_words(text: str) -> str:
    from anyascii import anyascii

    return anyascii(squad_words(text))


def characters(text: str) -> str:
    return " ".join(CHINESE_MARKS.sub("", _without_punctuation(text)))


def words_and_numbers(text: str) -> str:
    """SQuAD's words, but a mark that changes a number stays, as does an answer such as "A"."""
    text = re.sub(r"(?<=[<>=]) (?=-?\d)", "", re.sub("[−–]", "-", plain(text)))
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|(?<=\d)\.0+(?!\.?\d)", "", text)  # 1,000.0 is 1000
    kept = {at for found in re.finditer(MEANINGFUL, text) for at in range(*found.span())}
    bare = "".join(c for at, c in enumerate(text) if at in kept or not _is_punctuation(c))
    spaced = UNSPACED.sub(r" \1 ", bare)
    words = [word for word in spaced.split() if not ARTICLES.fullmatch(word)]
    return " ".join(words or spaced.split() or text.split())


def _without_punctuation(text: str) -> str:
    return text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character)[0] == "P"


def exact_match(said: str, gold: str) -> float:
    return float(said == gold)


def token_f1(said: str, gold: str) -> float:
    ours, theirs = Counter(said.split()), Counter(gold.split())
    return 2 * (ours & theirs).total() / ((ours + theirs).total() or 1)


def has_word(said: str, gold: str) -> float:
    return float(gold in re.split(r"""[\s:"'.,?!{}]+""", said))


def number_share(said: str, gold: str) -> float:
    """Of the numbers in the reply, the share that are the right one."""
    numbers = re.findall(r"\d+", said)
    return numbers.count(first_match(r"\d+", gold)) / (len(numbers) or 1)


def edit_similarity(said: str, gold: str) -> float:
    return round(100 * SequenceMatcher(None, said, gold).ratio()) / 100


def closeness(said: str, gold: str) -> float:
    """Of two percentages. It halves with every ten points."""
    return 0.5 ** (abs(float(said.strip("%")) - float(gold.strip("%"))) / 10)


def concordance(said: str, gold: str) -> float:
    """The share of pairs that two orderings of the same numbers put the same way round."""
    ours, theirs = (re.findall(r"\d+", re.sub(r"[^\d\s,]", "", text)) for text in (said, gold))
    pairs = set(combinations(theirs, 2))
    agreed = pairs.intersection(combinations(ours, 2)) if sorted(ours) == sorted(theirs) else ()
    return len(agreed) / (len(pairs) or 1)


def rouge_l_distinct(said: str, gold: str) -> float:
    """LongBench's ROUGE-L, from another package than the rest: it counts each word once."""
    from rouge import Rouge

    try:
        return Rouge(["rouge-l"]).get_scores(said, gold)[0]["rouge-l"]["f"]
    except (ValueError, RecursionError):  # no sentence, or an endless one; LongBench gives zero
        return 0.0


def _rouge(kind: str, said: str, gold: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    return float(RougeScorer([kind]).score(gold, said)[kind].fmeasure)


rouge_1, rouge_2 = partial(_rouge, "rouge1"), partial(_rouge, "rouge2")
rouge_l, rouge_lsum = partial(_rouge, "rougeL"), partial(_rouge, "rougeLsum")
