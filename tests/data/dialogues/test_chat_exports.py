"""Chats as messaging apps export them. All samples are model-written."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from gpt2nb.data.corpus import read
from gpt2nb.data.dialogues import holds_dialogues, read_dialogues
from gpt2nb.errors import Error

START = datetime(2024, 3, 4, 23, 58, tzinfo=timezone.utc)  # past midnight, 04/03 and 05/03 might be a month apart
SAID = [
    (0, "Ida", "did you lock the shed?"),
    (1, "Omar K", "yes\n\nkey: under the pot"),
    (3, "Ida", "good"),
    (12 * 60 + 1, "Omar K", "which pot though"),
    (13 * 60 + 3, "Ida", "the blue one"),  # from 11:59 AM to 1:01 PM
]
TURNS = [tuple(text for _, _, text in part) for part in (SAID[:3], SAID[3:])]
LINES = [
    "%d/%m/%Y, %H:%M - {}: {}",
    "%m/%d/%y, %I:%M %p - {}: {}",
    "%m/%d/%y, %I:%M\u202f%p - {}: {}",
    "\u200e[%d.%m.%y, %H:%M:%S] {}: {}",
    "%d.%m.%Y %H.%M - {}: {}",
    "%d-%m-%Y %H:%M - {}: {}",
    "%d/%m/%Y à %H:%M - {} : {}",
    "%d/%m/%Y %H:%M Uhr - {}: {}",
    "%y/%m/%d %H:%M - {}: {}",
    "[%H:%M, %d/%m/%Y] {}: {}",
    "%Y-%m-%dT%H:%M:%SZ {}: {}",
    "%Y-%m-%d %H:%M:%S+01:00\t{}\t{}",
    "%Y年%m月%d日 %H:%M {}：{}",
    "[%b %d, %Y at %I:%M %p] {}: {}",
    "%A, %d %B %Y %H:%M | {}: {}",
    "(%d-%b-%y %I:%M:%S %p) {}: {}",
]
TIMES = {
    "timestamp_ms": lambda time: int(time.timestamp() * 1000),
    "ts": lambda time: f"{time.timestamp():.6f}",
    "date": lambda time: time.isoformat(),
    "time": lambda time: 25569 + time.timestamp() / 86400,
    "created_at": lambda time: time.astimezone(timezone(timedelta(hours=time.minute % 7))).isoformat(),
    "Timestamp": lambda time: time.strftime("%d/%m/%Y %I:%M %p").replace("PM", "p. m."),
}


def export(form):
    return "".join((START + timedelta(minutes=at)).strftime(form).format(*said) + "\n" for at, *said in SAID)


def messages(key="date"):
    return [
        {"sender_name": who, "content": text, key: TIMES[key](START + timedelta(minutes=at))} for at, who, text in SAID
    ]


@pytest.mark.parametrize("form", LINES)
def test_dated_lines_in_any_spelling(save, told, form):
    path = save("chat.txt", export(form))
    found, notice = told(read_dialogues, path)
    assert ([each.turns for each in found], notice) == (TURNS, "")
    assert holds_dialogues(path)


def test_system_lines_and_placeholders_are_skipped_and_counted(save, told):
    said = [
        "This chat is private.",
        "Ida: look",
        'Ida changed the subject to "plans: May"',
        "Ida: <Medien ausgeschlossen>",
    ]
    said += ["+44 7700 900123: IMG-1.jpg (file attached)\nour shed", "Ida: \u200esticker omitted", "Ida: so red <3"]
    found, notice = told(read_dialogues, save("a.txt", "".join(f"04/03/2024, 09:15 - {line}\n" for line in said)))
    assert [each.turns for each in found] == [("look", "our shed", "so red <3")]
    assert "skipped 5 lines that no person wrote" in notice


@pytest.mark.parametrize(("end", "between"), [("\n", "\n"), ("\n", "---\n"), ("\n\n", "\n")])
def test_a_typed_transcript_with_dates_is_parted_by_its_gaps(save, end, between):
    talk = "".join(f"[2024-03-04 09:15] {line}{end}" for line in ("Ida: tea?", "Omar: yes", "Ida: good"))
    found = read_dialogues(save("a.txt", between.join([talk] * 2)))
    assert [each.turns for each in found] == [("tea?", "yes", "good")] * 2


def test_a_wrapper_with_a_name_and_a_date_is_no_message(told):
    found, notice = told(read_dialogues, {"name": "tea talks", "date": "2024-03-04", "data": [["a", "b"], ["c", "d"]]})
    assert len(found) == 2 and "left out 'name', 'date'" in notice


def test_a_bots_log_keeps_its_order_unless_it_is_reversed(told):
    def turns(*times):
        roles = ["user", "assistant", "user"]
        return told(read_dialogues, [[{"role": r, "content": str(t), "ts": t} for r, t in zip(roles, times)]])[0][
            0
        ].turns

    assert (turns(2, 1, 3), turns(3, 2, 1)) == (("2", "1", "3"), ("1", "2", "3"))


def test_messages_that_are_all_far_apart_are_one_dialogue():
    letters = read_dialogues(["2024-03-04 09:15 Ida: tea?", "2024-03-05 09:15 Omar: too late"])
    assert [list(each.turns) for each in letters] == [["tea?", "too late"]]


def test_bot_chooses_whose_turns_are_learned(save, told):
    path = save("chat.txt", export(LINES[0]))
    assert [each.replies for each in read_dialogues(path)] == [(1, 2), (1,)]
    assert [each.replies for each in read_dialogues(path, bot="ida")] == [(2,), (1,)]
    found, notice = told(read_dialogues, messages(), bot="Omar K")
    assert [each.replies for each in found] == [(1,)] and "1 dialogue without a reply" in notice
    assert read_dialogues(["User: a", "Bot: b", "User: c"], bot="User")[0].replies == (2,)
    with pytest.raises(Error, match="no speaker 'Omar'. Did you mean 'Omar K'. Its speakers are 'Ida', 'Omar K'"):
        read_dialogues(path, bot="Omar")


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [1, 0, 2, 4, 3]])
@pytest.mark.parametrize("key", TIMES)
def test_messages_are_put_in_the_order_of_their_times(save, told, key, order):
    mixed = [messages(key)[index] for index in order]
    for value in mixed, {"participants": [{"name": "Ida"}], "messages": mixed}:
        path = save("a.json", json.dumps(value))
        found, notice = told(read_dialogues, path)
        assert [each.turns for each in found] == TURNS and holds_dialogues(path)
        assert ("in the order of their times" in notice) == (order != sorted(order))


def test_the_newest_can_come_first_within_one_minute(told):
    rows = [
        {"from": who, "text": text, "date": "2024-03-04", "time": time}
        for who, text, time in [("Ida", "c", "9:16"), ("Omar", "b", "9:15"), ("Ida", "a", "9:15")]
    ]
    assert told(read_dialogues, rows)[0][0].turns == ("a", "b", "c")


def test_times_that_are_no_dates_change_nothing(told):
    rows = [
        {"speaker": who, "line": who * 2, "time": time}
        for who, time in [("a", "21:10"), ("b", "00:05"), ("c", "09:00")]
    ]
    found, notice = told(read_dialogues, rows)
    assert [each.turns for each in found] == [("aa", "bb", "cc")] and "could not read the times" in notice


def test_a_talk_with_a_bot_is_not_cut_by_a_silence():
    rows = [
        {"role": "user", "content": "a", "date": "2024-03-04"},
        {"role": "bot", "content": "b", "date": "2024-03-09"},
    ]
    assert read_dialogues([rows])[0].turns == ("a", "b")


def test_parts_join_into_one_line_and_what_has_no_text_is_counted(told):
    parts = ["take the ", {"type": "italic", "text": "late"}, " bus (", {"type": "link", "text": "no. 4"}, ")"]
    said = [{"actor": "Ida", "text": ""}, {"from": "Ida", "text": "cafÃ©?"}, {"from": "Ida", "photo": "1.jpg"}]
    said += [{"from": "Omar", "text": parts}]
    found, notice = told(read_dialogues, {"messages": [each | {"date": "2024-03-04T09:15:00"} for each in said]})
    assert [each.turns for each in found] == [("café?", "take the late bus (no. 4)")]
    assert "skipped 2 turns without text" in notice and "mended the garbled accents or emoji of 1 message" in notice


def test_whole_blocks_of_a_message_stay_on_lines_of_their_own():
    blocks = [{"type": "text", "text": "Read this."}, {"type": "text", "text": "Then that."}]
    found = read_dialogues([[{"role": "user", "content": blocks}, {"role": "assistant", "content": "ok"}]])
    assert found[0].turns[0] == "Read this.\nThen that."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("server.txt", "2024-03-04 09:15:00 INFO: up\n2024-03-04 09:15:01 ERROR: down\n" * 3),
        ("diary.txt", "04/03/2024 09:15 - Note: rain again\n05/03/2024 09:15 - Note: sun at last\n" * 3),
        ("posts.csv", "author,date,text\nIda,2024-03-04,rain again\nOmar,2024-03-05,sun at last\n"),
    ],
)
def test_other_dated_files_stay_text(save, name, content):
    assert not holds_dialogues(save(name, content))


@pytest.mark.parametrize("speaker", ["Ida", "Omar K"])
@pytest.mark.parametrize("name", ["chat.txt", "chat.json"])
def test_a_speakers_text_has_the_messages_that_open_a_conversation_or_get_no_reply(save, told, name, speaker):
    content = {
        "chat.txt": export(LINES[0]) + f"09/03/2024, 08:00 - {speaker}: anyone?\n",
        "chat.json": json.dumps(
            [*messages(), {"sender_name": speaker, "content": "anyone?", "date": "2024-03-09T08:00Z"}]
        ),
    }
    corpus, notice = told(read, save(name, content[name]), speaker=speaker.lower())
    assert list(corpus) == [*(text for _, who, text in SAID if who == speaker), "anyone?"]
    assert corpus.records and notice == ""


@pytest.mark.parametrize("separator", [None, "\n"])
def test_an_export_that_is_read_as_text_points_to_its_speakers(save, told, separator):
    _, notice = told(read, save("chat.txt", export(LINES[0])), separator=separator)
    assert "times and names" in notice and "'Ida', 'Omar K'" in notice and "speaker=" in notice and "SPEAKER" in notice
    log = export(LINES[0]).replace("Ida", "INFO").replace("Omar K", "ERROR")
    assert "speaker" not in told(read, save("log.txt", log), separator=separator)[1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (export(LINES[0]), {}, "no speaker 'Omar'.*Its speakers are 'Ida', 'Omar K'.*leave out speaker="),
        ("The owl waits for the rain to end.", {}, "no chat export or transcript.*Leave out speaker="),
        (export(LINES[0]), {"separator": "\n"}, "Leave out column, separator and template"),
    ],
    ids=["unknown", "prose", "separator"],
)
def test_a_speaker_that_cannot_be_found_is_refused(save, content, options, message):
    with pytest.raises(Error, match=message):
        read(save("chat.txt", content), speaker="Omar", **options)
