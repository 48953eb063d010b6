"""Each benchmark's sets, and how its own scoring code grades them. The wording is ours."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from memarch.text.problems import measures
from memarch.text.problems.grading import Choice, Classes, FreeText, Grader, Part


class Scoring(NamedTuple):
    grader: Grader
    max_tokens: int
    ask: str = "{}"
    """Follows the context, with the record's question in place of {}."""


Sets = dict[str, Scoring | str]
"""A set that is refused has the reason in place of its scoring."""


def _rule(*metrics: str, normalised: Callable[[str], str] = str, part: Part = str.strip) -> Grader:
    return FreeText(metrics, normalised, part, scores_cut_off=True)


def _first(pattern: str, metric: str = "exact_match") -> Grader:
    return _rule(metric, part=partial(measures.first_match, pattern))


_f1 = partial(_rule, "token_f1", "exact_match")
F1, ASCII_F1 = _f1(normalised=measures.squad_words), _f1(normalised=measures.ascii_words)
ROUGE, DISTINCT_ROUGE = _rule("rouge_l", "rouge_1", "rouge_2"), _rule("rouge_l_distinct", part=str)
NUMBERS, CHOICE = _rule("number_share"), Choice(scores_cut_off=True)
CODE_LINE = _rule("edit_similarity", part=measures.first_line_of_code)

SHORT = "Question: {}\nReply with the answer alone, in as few words as it takes.\nAnswer:"
UNANSWERABLE = 'If the text does not say, reply "unanswerable".\n' + SHORT
SENTENCES = "{}\nReply in a few sentences.\nAnswer:"
SUMMARY = "Summarise the text above in about a page.\nSummary:"
EXAMPLES = "Complete the last item as the others are completed, on one line.\n\n{}"
NEXT_LINE = "Write the line of code that comes next, and nothing else:\n"
JIEBA = "its metric depends on jieba's division of Chinese into words"

LONGBENCH: Sets = {
    "narrativeqa": Scoring(F1, 128, SHORT),
    "qasper": Scoring(F1, 128, UNANSWERABLE),
    "multifieldqa_en": Scoring(F1, 64, SHORT),
    **dict.fromkeys(("hotpotqa", "2wikimqa", "musique"), Scoring(F1, 32, SHORT)),
    **dict.fromkeys(("gov_report", "multi_news"), Scoring(DISTINCT_ROUGE, 512, SUMMARY)),
    "qmsum": Scoring(DISTINCT_ROUGE, 512, SENTENCES),
    **dict.fromkeys(("trec", "lsht"), Scoring(Classes(scores_cut_off=True), 64, EXAMPLES)),
    "triviaqa": Scoring(
        _f1(normalised=measures.squad_words, part=measures.first_line), 32, EXAMPLES
    ),
    "samsum": Scoring(_rule("rouge_l_distinct", part=measures.first_line), 128, EXAMPLES),
    "passage_count": Scoring(
        NUMBERS, 32, "How many different paragraphs are above? Give the number alone.\nAnswer:"
    ),
    "passage_retrieval_en": Scoring(
        NUMBERS, 32, "Summary: {}\nWhich paragraph is that of? Give its number alone.\nAnswer:"
    ),
    "passage_retrieval_zh": Scoring(NUMBERS, 32, "摘要：{}\n它概括了哪个段落？只写编号。\n答案："),
    "lcc": Scoring(CODE_LINE, 64, NEXT_LINE),
    "repobench-p": Scoring(CODE_LINE, 64, "{}" + NEXT_LINE),
    **dict.fromkeys(("multifieldqa_zh", "dureader", "vcsum"), JIEBA),
}

# Its own limits, of as few as 3 tokens, suit only a prompt that starts the answer's sentence.
INFINITEBENCH: Sets = {
    **dict.fromkeys(("passkey", "number_string"), Scoring(_first("[0-9]+"), 64)),
    "kv_retrieval": Scoring(_rule("has_word"), 128),
    "longbook_qa_eng": Scoring(F1, 40, SHORT),
    "longbook_qa_chn": Scoring(_f1(normalised=measures.characters), 40, "问题：{}\n只写答案。"),
    "longbook_sum_eng": Scoring(_rule("rouge_lsum"), 1200, SUMMARY),
    **dict.fromkeys(("longbook_choice_eng", "code_debug"), Scoring(CHOICE, 256)),
    "longdialogue_qa_eng": Scoring(
        _rule("has_word", part=str.upper), 40, "Whose name is $$MASK$$? Give the name alone."
    ),
    "math_find": Scoring(_first(r"\d+(\.\d+)?"), 64),
    "code_run": Scoring(_first(r"""[^\s.`'":]+(?=[\s.`'":]*$)"""), 2048),
    "math_calc": "its grader drops the minus signs, and changes with the model's name",
}

SCROLLS: Sets = {
    "narrative_qa": Scoring(F1, 64, SHORT),
    "qasper": Scoring(F1, 128, UNANSWERABLE),
    "quality": Scoring(CHOICE, 256),
    "contract_nli": Scoring(
        _rule("exact_match", normalised=measures.squad_words),
        32,
        "Claim: {}\nReply with one of: Entailment, Contradiction, Not mentioned.\nAnswer:",
    ),
    "qmsum": Scoring(ROUGE, 512, SENTENCES),
    "gov_report": Scoring(ROUGE, 1024, SUMMARY),
    "summ_screen_fd": Scoring(ROUGE, 512, "Summarise the episode above briefly.\nSummary:"),
}

# Its records hold their whole prompts.
ZEROSCROLLS: Sets = {
    "narrative_qa": Scoring(ASCII_F1, 64),
    "qasper": Scoring(ASCII_F1, 128),
    "musique": Scoring(ASCII_F1, 32),
    "quality": Scoring(CHOICE, 256),
    "gov_report": Scoring(ROUGE, 1024),
    **dict.fromkeys(("summ_screen_fd", "qmsum", "squality"), Scoring(ROUGE, 512)),
    "space_digest": Scoring(_first(r"\d+\.?\d*%", "closeness"), 36),
    "book_sum_sort": Scoring(_rule("concordance"), 256),
}

BABI = (
    "Facts about people and things are hidden in the text above, in order. Reply with the answer "
    'alone: a count as a word, what is carried as a list or "nothing", a route as in "n,e".\n'
    "Question: {}\nAnswer:"
)
BABILONG = {
    f"qa{number}": labels.split()
    for numbers, labels in {
        (1, 2, 3, 4, 11, 12, 13): "bathroom bedroom garden hallway kitchen office",
        (5,): "bill fred jeff mary apple football milk",
        (6, 9, 17, 18): "no yes",
        (7,): "none one two three",
        (8,): "apple football milk nothing",
        (10,): "maybe no yes",
        (14,): "bedroom cinema kitchen office park school",
        (15,): "cat mouse sheep wolf",
        (16,): "gray green white yellow",
        (19,): "e,e e,n e,s n,e n,n n,w s,e s,s s,w w,n w,s w,w",
        (20,): "bedroom bored garden hungry kitchen thirsty tired",
    }.items()
    for number in numbers
}
