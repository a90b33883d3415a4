"""Which texts are dialogues, and who says what."""

import pytest

from warmtalk.config.script import dialogue_turns


@pytest.mark.parametrize(
    "text, first, second",
    [
        ("(s1)Hello.(s2)Hi.", "Hello.", "Hi."),
        ("(S1): Hello.\n(S2): Hi.", "Hello.", "Hi."),
        ("- **(S1):** Hello.\n- **(S2)**: *Hi*.", "Hello.", "*Hi*."),
        ("（S1）：你好。（S2）：再见。", "你好。", "再见。"),
        ("Speaker 1: Hello.\nSpeaker 2: Hi.", "Hello.", "Hi."),
        ("**S1:** Hello.\n\n**S2:** Hi.", "Hello.", "Hi."),
        ("[S1] Hello.\n[S2] Hi.", "Hello.", "Hi."),
        ("(S1) hello (S2) hi", "hello", "hi"),
        ("Hello. (s2) Hi.", "Hello.", "Hi."),
        ("(s1) The sound (S2) is sharp. (s2) Unlike (S1).", "The sound (S2) is sharp.", "Unlike (S1)."),
    ],
)
def test_turns(text, first, second):
    assert [(speaker, words.strip()) for speaker, words in dialogue_turns(text)] == [(0, first), (1, second)]


@pytest.mark.parametrize(
    "text",
    [
        "The first heart sound (S1) is low, and the second (S2) is sharp.",
        "(S1) is low. (S2) follows it.",
        "There are three: (S1), (S2) and (S3).",
        "Close the switch (s1) first.",
        "S1: the first heart sound. Speaker 2: is the left one.",
    ],
)
def test_prose_that_mentions_a_mark_is_no_dialogue(text):
    assert dialogue_turns(text) == []
