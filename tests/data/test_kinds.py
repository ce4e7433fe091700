"""The general rules, each on a file from ../shared/faults and on others of its kind. All samples are model-written."""

import json
import shutil
from pathlib import Path

import pytest

from gpt2nb import read, read_dialogues
from gpt2nb.data.dialogues import holds_dialogues
from gpt2nb.data.turns import Dialogue
from gpt2nb.errors import Error

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.errors.Notice")


@pytest.fixture
def faults():
    folder = Path(__file__).parents[3] / "shared" / "faults"
    if not folder.is_dir():
        pytest.skip("needs the inputs in ../shared/faults")
    return folder


def turns(source, **options):
    return [each.turns for each in read_dialogues(source, **options)]


def learned(source, **options):
    return [each.turns[index] for each in read_dialogues(source, **options) for index in each.replies]


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def bot(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def call(name, arguments, **fields):
    function = {"name": name, "arguments": arguments}
    return bot("", tool_calls=[{"type": "function", "function": function, **fields}])


BRIDGE = [
    ("The bridge opened in 1911.\n\nWhen did it open?", "1911"),
    ("The tower is made of flint.\n\nWhat is it made of?", "flint"),
]
SHARED_TURNS = {
    "message_tree.jsonl": [
        ("How do I keep basil alive?", "Give it sun and water."),
        ("What is a spring tide?", "The highest of the month."),
    ],
    "assistant_export.json": [
        ("Why is my loaf flat?", "The yeast may be old."),
        ("My door squeaks.", "Oil the top hinge."),
    ],
    "preferences.json": [
        ("Is the path muddy?", "Yes, wear boots."),
        ("Any buses today?", "One at nine.", "And back?", "The last is at five."),
    ],
    "answers_list.jsonl": BRIDGE,
    "answers_nested.json": BRIDGE,
    "typed_parts.jsonl": [("Is it raining?", "Only a drizzle."), ("Is it cold?", "Take a coat.")],
    "team_export": [("@south did you water the beans?", "beans & peas, both done")],
    "team_export/garden": [("@south did you water the beans?", "beans & peas, both done")],
    "team_export/garden/2024-05-01.json": [("@south did you water the beans?", "beans & peas, both done")],
    "whatsapp_extras.txt": [("where are you?", "by the fountain", "did you get the form?", "signed and sent")],
}


@pytest.mark.parametrize("name", SHARED_TURNS)
def test_shared_files_give_their_turns(faults, name):
    found = read_dialogues(faults / name)
    assert [each.turns for each in found] == SHARED_TURNS[name]
    assert all(each.replies[-1] == len(each.turns) - 1 for each in found)
    assert holds_dialogues(faults / name)


def test_shared_marks(faults, told):
    first, _ = read_dialogues(faults / "weight_zero.jsonl")
    assert (len(first.turns), first.replies) == (4, (3,))
    found, notice = told(learned, faults / "thumbs.json")
    assert found == ["Second on the left."] and "skipped 1 record that it marks as unwanted" in notice


def test_shared_files_with_named_columns(faults):
    for options in {}, {"prompt": "conversations"}:
        assert turns(faults / "preferences.json", response="chosen", **options) == SHARED_TURNS["preferences.json"]
    for name in "answers_list.jsonl", "answers_nested.json":
        assert turns(faults / name, response="answers") == BRIDGE
        for response in "answers.text", "{answers.text}":
            assert turns(faults / name, prompt="{context}\n\n{question}", response=response) == BRIDGE


def test_shared_export(faults, told):
    found, notice = told(learned, faults / "team_export", bot="south")
    assert found == ["beans & peas, both done"] and "skipped 3 messages that no person wrote" in notice


def test_shared_tool_call_and_reasoning(faults, told):
    first, second = read_dialogues(faults / "tool_call.jsonl")
    assert first.tool_steps == {1: (call("depth", {"place": "harbour"}), {"role": "tool", "content": "4.2"})}
    assert (first.turns[1], first.replies, second.tool_steps) == ("It is 4.2 metres deep.", (1,), {})
    found, notice = told(read_dialogues, faults / "reasoning_field.jsonl")
    assert (found[0].reasoning, notice) == ({1: "Seven times thirteen makes 91."}, "")


def test_shared_tables(faults, told):
    found, notice = told(read, faults / "spilled_cells.csv", column="body")
    assert list(found) == ["see you at the gate", "win a kettle, reply today, terms apply", "the bus is late again"]
    assert "rejoined" in notice
    assert "took 'cat', 'chat' as the header" in told(read, faults / "no_header.csv", column=0)[1]


def test_shared_people_named_like_roles(faults):
    (found,) = read_dialogues(faults / "people_named_like_roles.txt")
    assert (len(found.turns), found.persona) == (4, ())


@pytest.mark.parametrize(
    ("name", "start"),
    [("polish_cp1250.txt", "Wczoraj poszłam nad rzekę"), ("russian_cp1251.txt", "Вчера я пошла к реке")],
)
def test_shared_code_pages(faults, name, start):
    assert next(iter(read(faults / name))).startswith(start)


@pytest.mark.parametrize("mark", [{"weight": 0.0}, {"weight": 0}, {"Weight": "0,0"}])
def test_a_marked_turn_stays_as_history(save, mark):
    said = [("human", "2+2?", {}), ("gpt", "5", mark), ("human", "Sure?", {}), ("gpt", "4", {})]
    messages = [{"from": name, "value": text, **fields} for name, text, fields in said]
    path = save("a.jsonl", jsonl({"conversations": messages}, {"conversations": messages[:2]}))
    assert list(read_dialogues(path)) == [Dialogue(("2+2?", "5", "Sure?", "4"), (), (3,))]


def test_a_dialogue_without_replies_learns_nothing():
    assert Dialogue(("a", "b"), replies=()).replies == ()
    with pytest.raises(Error, match="does not learn 1 turn that it marks as unwanted"):
        read_dialogues([[user("a"), bot("b", weight=0)]])


@pytest.mark.parametrize(("good", "bad"), [("TRUE", "FALSE"), ("1", "0"), ("1.0", "0.0")])
def test_an_unpaired_preference_with_a_false_label_is_skipped(save, told, good, bad):
    path = save("a.csv", f"prompt,completion,label\nTea?,Gladly.,{good}\nCake?,Go away.,{bad}\n")
    notice = "a.csv: skipped 1 record that it marks as unwanted, first in record 2."
    assert told(learned, path) == (["Gladly."], notice)
    assert learned(path, prompt="prompt", response="completion") == ["Gladly.", "Go away."]


@pytest.mark.parametrize("column", ["label", "correct", "helpful", "thumbs_up", "train", "weight"])
@pytest.mark.parametrize("value", [0, False])
def test_no_other_column_is_a_mark(told, column, value):
    rows = [{"question": "Is ice hot?", "answer": "No.", column: value}]
    found, notice = told(learned, rows)
    assert found == ["No."] and f"left out {column!r}" in notice
    assert list(read(rows, column="answer")) == list(read([{"text": "No.", column: value}])) == ["No."]


def test_a_label_can_be_the_answer():
    assert learned([{"text": "Ice is hot.", "label": False}], prompt="text", response="label") == ["False"]
    assert list(read([{"text": "Ice is hot.", "label": False}])) == ["Ice is hot."]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Tea?", "chosen": "Gladly.", "rejected": "Go away, I am busy."},
        {"Question": "Tea?", "response_chosen": "Gladly.", "response_rejected": "Go away."},
        {"prompt": [user("Tea?")], "chosen": [bot("Gladly.")], "rejected": [bot("Go away.")]},
        {"prompt": "Tea?", "chosen": [user("Tea?"), bot("Gladly.")], "rejected": [user("Tea?"), bot("Go away.")]},
        {"chosen": [user("Tea?"), bot("Gladly.")], "rejected": [user("Tea?"), bot("Go away.")]},
        {"chosen": "\n\nHuman: Tea?\n\nAssistant: Gladly.", "rejected": "\n\nHuman: Tea?\n\nAssistant: Go away."},
        {
            "input": {"messages": [user("Tea?")]},
            "preferred_output": [bot("Gladly.")],
            "non_preferred_output": [bot("Go away.")],
        },
    ],
)
def test_only_the_chosen_answer_is_learned(save, told, record):
    for path in save("a.jsonl", jsonl(record, record)), save("one.json", jsonl(record)):
        found, notice = told(read_dialogues, path)
        assert set(found) == {Dialogue(("Tea?", "Gladly."))} and holds_dialogues(path)
        assert all(each.rejected.startswith("Go away") for each in found) and "left out" not in notice


TREE = "id,reply_to,speaker,text,score\n4,2,Ida,Thanks.,\n1,,Ida,Which glue?,\n2,1,Omar,Wood glue.,9\n3,1,Pia,Tape.,2\n"


def test_a_tree_in_a_table_follows_its_best_replies(save, told):
    found, notice = told(turns, save("a.csv", TREE))
    assert found == [("Which glue?", "Wood glue.", "Thanks.")] and "left out 1 rival message" in notice


def test_a_tree_follows_the_current_node_or_else_the_last_try():
    nodes = [user("Name a fish.", id="q"), bot("Cod.", id="x", parentId="q"), bot("Eel.", id="y", parentId="q")]
    assert turns([{"messages": nodes}]) == [("Name a fish.", "Eel.")]
    history = {"messages": {node["id"]: {"parentId": None, **node} for node in nodes}, "currentId": "x"}
    assert turns([{"title": "Fish", "log": {"history": history}}]) == [("Name a fish.", "Cod.")]


def test_a_trees_ids_are_in_the_column_that_the_parents_name():
    rows = [user("Name a fish.", key="q", previous_key=None, user_id=1)]
    rows += [bot(text, key=text, previous_key="q", user_id=2) for text in ("Cod.", "Eel.")]
    assert turns(rows) == [("Name a fish.", "Eel.")]
    assert turns({"active_leaf": "Cod.", "nodes": rows}) == [("Name a fish.", "Cod.")]


def test_a_tree_can_hold_its_replies_within_itself():
    root = user("Name a fish.", replies=[bot("Owl.", rank=1, replies=[]), bot("Cod.", rank=0, replies=[])])
    assert turns([{"tree_id": 1, "prompt": root}] * 2) == [("Name a fish.", "Cod.")] * 2


def test_a_quote_in_a_chat_makes_no_tree():
    rows = [{"id": at, "from": "AB"[at % 2], "text": f"m{at}"} for at in range(5)]
    rows[3]["reply_to"] = 0
    assert turns(rows) == [("m0", "m1", "m2", "m3", "m4")]


@pytest.mark.parametrize(
    "fields",
    [
        {"answer": ["Oslo", "in Oslo"]},
        {"answers": [{"answer": "Oslo"}, {"answer": "Norway"}]},
        {"answers": '["Oslo", "in Oslo"]'},
        {"responses": [{"text": "Rome", "score": 1}, {"text": "Oslo", "score": 7}]},
        {"answers": [{"text": "Rome", "rank": 2}, {"text": "Oslo", "rank": 1}]},
    ],
)
def test_one_of_several_answers_is_learned(fields):
    rows = [{"passage": "Liv lives in Oslo.", "question": "Where?", **fields}, {"question": "Why?", "answers": []}]
    assert turns(rows) == [("Liv lives in Oslo.\n\nWhere?", "Oslo")]


def test_nested_records_get_the_fields_around_them(save):
    cards = [{"question": "Who rows?", "answer": "Liv"}, {"question": "When?", "answer": "At dawn"}]
    book = {"chapters": [{"heading": "One", "pages": [{"story": "Liv rows at dawn.", "cards": cards}]}]}
    path = save("a.json", json.dumps(book))
    assert turns(path) == [("Liv rows at dawn.\n\nWho rows?", "Liv"), ("Liv rows at dawn.\n\nWhen?", "At dawn")]
    assert holds_dialogues(path)
    log = [{"sender": "human", "text": "Tea?"}, {"sender": "assistant", "text": "Gladly."}]
    chats = [{"name": "Tea", "created_at": "2024-03-04", "chat_messages": log}] * 2
    assert turns(chats) == [("Tea?", "Gladly.")] * 2 and holds_dialogues(chats)


def test_named_columns_are_found_at_any_depth():
    sets = [{"topic": "owls", "tags": [{"tag": "for all ages"}], "rounds": [{"cards": [{"ask": "Who?", "say": "Me"}]}]}]
    assert turns(sets * 2, prompt="{topic}: {ask}", response="say") == [("owls: Who?", "Me")] * 2


def test_nested_text_is_read_and_not_its_titles():
    albums = [{"album": "Low Tide", "songs": [{"lyrics": "mud and gulls"}, {"lyrics": "one red boat"}]}]
    assert list(read(albums)) == list(read(albums, column="lyrics")) == ["mud and gulls", "one red boat"]
    assert next(iter(read(albums, template="{album}: {lyrics}"))) == "Low Tide: mud and gulls"
    assert list(read(albums, column="album")) == ["Low Tide"]
    posts = [{"body": "a new shed", "comments": [{"author": "Ida", "text": "it looks so good"}]}]
    assert list(read(posts)) == ["a new shed"] and not holds_dialogues(posts)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: {"parts": [{"text": text}, {"inlineData": {"data": "AA"}}]},
        lambda text: {"content": [{"type": "input_text", "content": text}, {"type": "image", "value": "a.png"}]},
        lambda text: {"content": [{"type": "text", "text": {"value": text}}]},
        lambda text: {"content": {"type": "text", "text": text}},
    ],
)
def test_typed_parts(wrap):
    messages = [{"role": "user", **wrap("Tea?")}, {"role": "model", **wrap("Gladly.")}]
    assert turns([{"contents": messages}] * 2) == [("Tea?", "Gladly.")] * 2


ARGUMENTS = {"town": "Bath", "days": 2}
SCHEMA = {"name": "rain", "parameters": {"type": "object", "maxProperties": 2}}


@pytest.mark.parametrize(
    ("steps", "ids"),
    [
        ([bot(None, function_call={"name": "rain", "arguments": ARGUMENTS}), {"role": "function", "content": "3"}], 0),
        (
            [
                {"from": "function_call", "value": json.dumps({"name": "rain", "arguments": ARGUMENTS})},
                {"from": "observation", "value": "3"},
            ],
            0,
        ),
        (
            [
                bot([{"type": "tool_use", "id": "c1", "name": "rain", "input": ARGUMENTS}]),
                user([{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "3"}]}]),
            ],
            1,
        ),
        (
            [
                {"type": "function_call", "call_id": "c1", "name": "rain", "arguments": json.dumps(ARGUMENTS)},
                {"type": "function_call_output", "call_id": "c1", "output": 3},
            ],
            1,
        ),
        (
            [
                {"role": "model", "parts": [{"functionCall": {"name": "rain", "args": ARGUMENTS}}]},
                {"role": "user", "parts": [{"functionResponse": {"response": 3}}]},
            ],
            0,
        ),
    ],
)
def test_tool_steps_go_before_their_reply(save, steps, ids):
    record = {"messages": [user("Rain?"), *steps, bot("3 mm."), user("And snow?"), steps[0]], "tools": [SCHEMA]}
    (found,) = read_dialogues(save("a.jsonl", jsonl(record)))
    result = {"role": "tool", "content": "3"} | ({"tool_call_id": "c1"} if ids else {})
    asking = call("rain", ARGUMENTS, **({"id": "c1"} if ids else {}))
    assert found.tool_steps == {1: (asking, result), 3: (asking,)}
    assert (found.turns, found.replies) == (("Rain?", "3 mm.", "And snow?", ""), (1, 3))
    assert found.tools == ({"type": "function", "function": SCHEMA},)


def test_what_is_said_before_a_result_is_not_joined_to_the_reply():
    steps = [bot("<call>rain</call>"), {"role": "tool", "content": "3"}]
    (found,) = read_dialogues([[user("Rain?"), *steps, bot("3 mm.")]])
    assert (found.turns, found.tool_steps) == (("Rain?", "3 mm."), {1: tuple(steps)})


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("Odd?"), bot("Yes.", thinking="Nine is odd.")]},
        [user("Odd?"), bot([{"type": "thinking", "thinking": "Nine is odd."}, {"type": "text", "text": "Yes."}])],
        [user("Odd?"), bot([{"type": "reasoning", "text": "Nine is odd."}]), bot("Yes.")],
        {"question": "Odd?", "Reasoning": "Nine is odd.", "answer": "Yes."},
    ],
)
def test_reasoning_is_kept_beside_its_reply(told, record):
    found, notice = told(read_dialogues, [record])
    assert (list(found), notice) == ([Dialogue(("Odd?", "Yes."), reasoning={1: "Nine is odd."})], "")


def test_an_export_in_a_zip(save, told, tmp_path):
    def day(*messages):
        return json.dumps([{"type": "message", "ts": str(1714607900 + at), **each} for at, each in messages])

    people = [{"id": "W1", "name": "ida"}, {"id": "W2", "name": "omar"}, {"id": "W3", "name": "clock", "is_bot": True}]
    first = (0, {"user": "W1", "text": "see <https://a.example|this> in <#C1|shed>, <!here>"})
    topic = (1, {"user": "W2", "subtype": "channel_topic", "text": "set the topic: nails"})
    save("club/members.json", json.dumps({"members": people}))
    save("club/canvases.json", json.dumps({"a": [{"x": 1}], "b": [{"x": 2}]}))
    save("club/shed/2024-05-01.json", day(first, topic, (2, {"user": "W3", "text": "It is midnight."})))
    save("club/shed/2024-05-02.json", day((200, {"user": "W2", "text": "<@W1> 3 &lt; 4"})))
    save("club/shed/photo.jpg", b"\xff\xd8\xff")
    for source in tmp_path / "club", shutil.make_archive(tmp_path / "export", "zip", tmp_path, "club"):
        found, notice = told(turns, source, bot="Omar")
        assert found == [("see this in #shed, @here", "@ida 3 < 4")] and holds_dialogues(source)
        assert "skipped 2 messages that no person wrote" in notice and "holding no dialogues" in notice


def test_events_of_other_apps_are_nobodys_words():
    said = [
        {"author": {"name": "Ida"}, "content": "Joined the server.", "type": "GuildMemberJoin"},
        {"author": {"name": "Ida"}, "content": "anyone here?", "type": "Default"},
        {"author": {"name": "Greeter", "isBot": True}, "content": "Welcome!"},
        {"author": {"name": "Omar"}, "content": "Omar called you.", "call_duration": 0},
        {"author": {"name": "Omar"}, "content": "just me", "type": "Reply"},
    ]
    export = {"messages": [each | {"timestamp": "2024-03-04T09:15:00"} for each in said]}
    assert turns(export) == [("anyone here?", "just me")]
    assert learned(export, bot="Greeter") == ["Welcome!"]


def test_calls_files_polls_and_places_in_a_text_export(save):
    said = ["Ida: video call later?", "Omar: Missed group video call", "Omar: live location shared"]
    said += ["Omar: plan 2.pdf • 3 pages \u200e<attached: 7-plan 2.pdf>", "Omar: a b.vcf (Datei angehängt)\na b"]
    said += ["Omar: UMFRAGE:\nWann?\nOPTION: Montag (2 Stimmen)", "Omar: location: the park", "Ida: NOTE:\nbring tea"]
    path = save("a.txt", "".join(f"[04.03.24, 09:15:00] {line}\n" for line in said))
    assert turns(path) == [("video call later?", "location: the park", "NOTE:\nbring tea")]


def test_a_zip_is_read_like_its_folder(save, tmp_path):
    save("book/10.txt", "ten"), save("book/2.txt", "two"), save("book/__MACOSX/2.txt", "junk")
    assert list(read(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "book"))) == ["two", "ten"]
    with pytest.raises(Error, match="Cannot open cut.zip"):
        read(save("cut.zip", (tmp_path / "a.zip").read_bytes()[:-30]))


@pytest.mark.parametrize("names", [("System", "Ida"), ("Ida", "System", "Omar")])
def test_a_person_may_be_named_like_a_role(names):
    said = [(name, f"line {number}") for number, name in enumerate(names * 2)]
    for source in [f"{name}: {text}" for name, text in said], [{"speaker": name, "text": text} for name, text in said]:
        assert list(read_dialogues(source)) == [Dialogue(tuple(text for _, text in said))]


def test_system_gives_a_persona_to_dialogues_without_one():
    rows = [[user("a"), bot("b")], [{"role": "developer", "content": "Be slow."}, user("c"), bot("d")]]
    for source in rows, read_dialogues(rows):
        assert [each.persona for each in read_dialogues(source, system="Be brief.")] == [("Be brief.",), ("Be slow.",)]


def test_bot_matches_a_whole_name():
    lines = ["Ida: who?", "Anna: me", "Ann: no, me", "Ann A: or me"]
    assert [learned(lines, bot=name) for name in ("ann", "Anna", "Ann A")] == [["no, me"], ["me"], ["or me"]]
    with pytest.raises(Error, match="no speaker 'Ann'"):
        read_dialogues(lines[:2], bot="Ann")


def test_spilled_text_is_rejoined_in_its_own_column(save):
    path = save("a.csv", "note;stars;;\nthe soup was cold;2;;\nwarm bread; good butter;5;\n")
    assert list(read(path, template="{stars} {note}")) == ["2 the soup was cold", "5 warm bread; good butter"]


@pytest.mark.parametrize("first", ["red\trouge", "line\tligne"])
def test_a_first_row_is_never_lost_in_silence(save, told, first):
    path = save("a.tsv", f"{first}\nblue\tbleu\n")
    for reader, options in (read, {"column": 1}), (read_dialogues, {"prompt": 0, "response": 1}):
        assert "took {!r}, {!r} as the header".format(*first.split()) in told(reader, path, **options)[1]
