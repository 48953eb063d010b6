import pytest

from memarch.text.problems.choices import read_choice

OPTIONS = ["the mill", "the barn", "A mill by the river", "1.5"]


@pytest.mark.parametrize(
    "reply",
    [
        *("B", '"B"', "'B'.", "“B”", "b", "(b)", "b) the barn", "[B]", "**B**", "`B`", "B.", ": B"),
        *(r"\boxed{B}", r"$\boxed{\text{B}}$", r"So \[ \boxed{\textbf{(B)}} \]"),
        *("<answer>B</answer>", '{"answer": "B"}', "答案是B。", "答案：（B）", "Option B"),
        "The correct option is B.",
        "The correct answer is (B)",
        "The answer is b.",
        "The answer to this question is most likely option B.",
        "Answer:\n\nB",
        "I would choose B, since A is too far.",
        "I think it's B.",
        "B is correct, and A is not.",
        "B because the mill burnt down.",
        "A guess: the correct answer is (B).",
        "The barn.",
        "She hid it in the barn.",
        "It is not the mill but the barn.",
        "The answer is not A. It is B.",
        "The answer is B, not C.",
        "Is the answer A? No. The answer is B.",
        "A is wrong, so the answer is B.",
        "Since it is not A, the answer is B.",
        "The answer is B. One might think the answer is C, but it is not.",
        "The answer is B. However, some would argue that the answer is C.",
        "The answer is B. People often believe the correct answer is C.",
        "I don't think that the answer is C. It might be B.",
        "The claim that is not supported is B.",
        "Option A - the mill\nOption B - the barn\n\nThe place is:\n\nB. the barn",
        "B. It is tempting to answer C.",
        "At first I thought the answer is C. The answer is B.",
        "Answer: A\nNo, wait. Answer: **B**",
        "A. the mill: too far.\nB. the barn: fits.\nC. no river.\n\nFinal answer: B",
        "The options:\nA. the mill\nB. the barn\n\nIt must be in:\nB. the barn",
        "B\n\nA. is wrong\nC. is wrong",
        "The answer is B.\nOption A is incorrect.\nOption C is also incorrect.",
        "B.\n\nQuestion: Who?\nA. Ann\nB. Bo\nAnswer: A",
        "Question: Where?\nAnswer: B",
        *("__B__", "_B_", "Ｂ", "答案：（Ｂ）", "我认为B是正确的，A不对。", "答案不是A，是B"),
        *("Ответ: B", "正解はBです。", "정답은 B입니다.", "B.Because it is near."),
        "It isn’t A. It’s B.",
        "A is too far. B fits the text. C has no river.\n\nSo B.",
        "**A.** Incorrect.\n**B.** Correct.\n**C.** Incorrect.",
        "The answer is A. Wait, no, it's B.",
        "The answer is A. Actually, I was wrong: it is B.",
        "The answer is A. Sorry, I meant B.",
        "A... no wait, B.",
        "Answer: A\n\nHmm, on second thought, the answer is B.",
        "The answer is B. Actually, C is close.",
        "I'm not certain, my best guess is B.",
        "The text does not say, however the answer is B.",
        "If I had to choose, I would pick B.",
        "While A might seem right, B is the correct answer.",
        "The answer is B, and A and C are wrong.",
        "The answer is B, so the answer C is ruled out.",
        "The answer is B. So why is the answer C tempting? It has a river.",
        "The answer is B.\nIf it rained, the correct answer would be C.",
        "Option A is no mistake.\n\nOption C: too wet.\n\nAnswer: B",
        "Since A is far, the answer would be B.",
    ],
)
def test_a_choice_is_read_as_models_write_it(reply):
    assert read_choice(reply, OPTIONS) == "B"


@pytest.mark.parametrize(
    "reply",
    [
        "A storm is mentioned.",
        "The answer is a tower.",
        "The answer is A or B.",
        "A, B",
        "Either the mill or the barn.",
        "It is not B.",
        "B is wrong.",
        "E",
        "15",
        "I cannot choose between A, B, C or D.",
        "A. the mill\nB. the barn\nC. A mill by the river\nD. 1.5",
        "The answer is B. The answer is C.",
        "The answer is B or maybe C.",
        "The answer is B. Wait, that is wrong.",
        "Both A and B are correct.",
        "A, B, and C are wrong.",
        "It can’t be B.",
        "It cannot be B.",
        "There is no mention of the barn.",
        "Sorry, the passage doesn’t mention the barn.",
        "As an A.I., I cannot answer.",
        "Please provide options A-D.",
    ],
)
def test_a_reply_that_a_person_could_not_read_picks_nothing(reply):
    assert read_choice(reply, OPTIONS) is None


@pytest.mark.parametrize(
    ("reply", "options", "letter"),
    [
        ("Answer: A mill by the river", OPTIONS, "C"),
        ("The answer is A because it is near.", OPTIONS, "A"),
        ("1.5", OPTIONS, "D"),
        ("I think the answer is J.", [f"town {number}" for number in range(10)], "J"),
        ("I", [f"town {number}" for number in range(10)], "I"),
        ("Vitamin C", ["Vitamin C", "Vitamin A", "Iron"], "A"),
        ("Zoë Li", ["Ann", "Zoe\u0308\xa0Li"], "B"),
        ("Not mentioned", ["True", "Not mentioned"], "B"),
        ("No, it is not.", ["Yes", "No"], "B"),
        ("答案是谷仓。", ["磨坊", "谷仓"], "B"),
        ("İzmir", ["Ankara", "İzmir"], "B"),
        ("Амбар.", ["мельница", "амбар"], "B"),
        ("It is `__init__`.", ["init", "__init__"], "B"),
    ],
)
def test_an_options_text_is_told_from_a_letter(reply, options, letter):
    assert read_choice(reply, options) == letter
