"""Values stay whole, every field is used or named, and people are people. All samples are model-written."""

import json

import pytest

from gpt2nb import read, read_dialogues
from gpt2nb.data.dialogues import holds_dialogues
from gpt2nb.data.loading import load_data
from gpt2nb.data.turns import Dialogue
from gpt2nb.errors import Error

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.errors.Notice")


def turns(source, **options):
    return [dialogue.turns for dialogue in read_dialogues(source, **options)]


def as_finetune_reads(source):
    data, _ = load_data(source, None, dialogues=False)
    return [dialogue.turns for dialogue in data]


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


DATA = [
    {"loaves": 2, "ready": "07:30"},
    {"name": "Zoë", "text": "hello", "note": None},
    {"role": "baker", "content": "rye", "sliced": True},
    [{"text": "Tam", "label": "person"}, {"text": "Mill Lane", "label": "place"}],
    [{"name": "Tam", "text": "hello"}],
    [{"type": "PER", "text": "Tam"}],
]


@pytest.mark.parametrize("answer", [*DATA, [[1, 2.5], [3]]], ids=str)
@pytest.mark.parametrize("column", ["output", "response", "answer"])
def test_an_object_or_a_list_of_objects_is_learned_as_json(save, told, column, answer):
    expected = ("Fill it in.", json.dumps(answer, ensure_ascii=False))
    path = save("a.jsonl", jsonl(*[{"instruction": "Fill it in.", column: answer}] * 2))
    assert told(turns, path) == ([expected] * 2, "")
    for response in column, 1, f"{{{column}}}":
        assert told(turns, path, prompt="instruction", response=response) == ([expected] * 2, "")


def test_objects_without_a_text_are_no_rival_answers():
    calls = [{"name": "heat", "arguments": {"to": 220}}, {"name": "bake", "arguments": {}}]
    assert turns([{"query": "Bake.", "answers": calls}]) == [("Bake.", json.dumps(calls))]


def test_a_prompt_shows_all_the_answers_to_choose_from(told):
    rows = [{"q": "Which rises?", "answers": ["salt", "yeast"], "right": 1}]
    assert told(turns, rows, prompt="{q}\n{answers}", response="right") == ([("Which rises?\nsalt\nyeast", "1")], "")


def test_an_empty_list_is_an_answer_too():
    assert turns([{"input": "It rained.", "output": []}]) == [("It rained.", "[]")]


@pytest.mark.parametrize("answer", DATA, ids=str)
def test_a_message_may_hold_such_an_answer(answer):
    assert turns([chat("Fill it in.", answer)]) == [("Fill it in.", json.dumps(answer, ensure_ascii=False))]


def test_an_inner_key_takes_part_of_an_object_and_names_the_rest(told):
    rows = [{"ask": "Who?", "found": {"who": {"name": "Tam", "age": 9}, "sure": True}}]
    found, notice = told(turns, rows, prompt="ask", response="found.who")
    assert found == [("Who?", '{"name": "Tam", "age": 9}')] and "left out 'found.sure'." in notice


@pytest.mark.parametrize("body", ["    return x + x", "\treturn x + x", "    y = x\n    return y + x"])
def test_a_reply_keeps_its_indentation(save, body):
    pandas = pytest.importorskip("pandas")
    rows = [{"prompt": "def twice(x):", "completion": body}]
    table = save("a.csv", pandas.DataFrame(rows).to_csv(index=False))
    swapped = save("b.csv", pandas.DataFrame(rows)[["completion", "prompt"]].to_csv(index=False))
    for source in rows, table, swapped, [chat("def twice(x):", body + "\n")], [["def twice(x):", body]]:
        assert turns(source) == [("def twice(x):", body)]
    assert turns(table, prompt="prompt", response="completion") == [("def twice(x):", body)]


@pytest.mark.parametrize("reply", [" yes", "  yes  ", "\nyes\n"])
def test_padding_is_no_indentation(reply):
    assert turns([{"prompt": "  Tea?", "completion": reply}]) == [("Tea?", "yes")]


@pytest.mark.parametrize("column", ["conversations", "text", "log"])
@pytest.mark.parametrize("kind", ["list", "array", "json"])
def test_a_cell_that_holds_messages_is_that_list(save, column, kind):
    pandas, numpy = pytest.importorskip("pandas"), pytest.importorskip("numpy")
    said = [('I can\'t find the "rye" } {', "Top shelf.\nBy the oats."), ("Any buns?", "Six are left.")]
    chats = [[{"from": "human", "value": ask}, {"from": "gpt", "value": reply}] for ask, reply in said]
    cells = list(map({"list": list, "array": numpy.array, "json": json.dumps}[kind], chats))
    path = save("a.csv", pandas.DataFrame({column: cells}).to_csv())
    assert turns(path) == as_finetune_reads(path) == said


def test_a_prompt_and_its_completion_may_be_such_cells(save):
    pandas, numpy = pytest.importorskip("pandas"), pytest.importorskip("numpy")
    ask, answer = chat(numpy.array([{"type": "text", "text": "Tea?"}]), "Please.")
    path = save("a.csv", pandas.DataFrame([{"prompt": [ask], "completion": [answer]}]).to_csv())
    assert turns(path) == turns(path, prompt="prompt", response="completion") == [("Tea?", "Please.")]


def test_each_pattern_of_an_intent_is_a_dialogue(save, told):
    intents = [
        {"tag": "bread", "patterns": ["Any rye?", "Got bread?"], "responses": ["Plenty.", "Yes."], "context": "shop"},
        {"tag": "bye", "patterns": ["Bye", "See you", "Cheerio"], "responses": ["Come again."], "context": ""},
    ]
    path = save("intents.json", json.dumps({"intents": intents}))
    expected = [(pattern, intent["responses"][0]) for intent in intents for pattern in intent["patterns"]]
    assert as_finetune_reads(path) == turns(path, prompt="patterns", response="responses") == expected
    found, notice = told(turns, path)
    assert found == expected and "left out 'tag', 'context'" in notice and "left out 1 other" in notice


def test_a_list_of_prompts_beside_one_answer():
    rows = [{"asks": ["Open?", "Shut?"], "says": "Open."}]
    assert turns(rows, prompt="asks", response="says") == [("Open?", "Open."), ("Shut?", "Open.")]
    with pytest.raises(Error, match="Record 1 of the data has 2 prompts beside 2 answers"):
        read_dialogues([{"questions": ["Open?", "Shut?"], "answers": ["Yes.", "No."]}] * 2)


@pytest.mark.parametrize("header", ["Questions,Answers", "prompts,responses", "Inputs,Outputs"])
def test_headings_may_be_plural(save, header):
    path = save("a.csv", f"{header}\nDo you slice it?,If you ask us.\nIs there a cafe here?,Only at the back.\n")
    expected = [("Do you slice it?", "If you ask us."), ("Is there a cafe here?", "Only at the back.")]
    assert turns(path) == as_finetune_reads(path) == expected


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("role", [{}, {"role": "system"}])
def test_geminis_format_keeps_its_instruction_and_tools(save, told, role, count):
    record = {
        "systemInstruction": {**role, "parts": [{"text": "You run a bakery."}]},
        "contents": [{"role": "user", "parts": [{"text": "Buns?"}]}, {"role": "model", "parts": [{"text": "Six."}]}],
        "tools": [{"functionDeclarations": [{"name": "stock"}]}],
    }
    tools = ({"type": "function", "function": {"name": "stock"}},)
    path = save("a.jsonl", jsonl(*[record] * count))
    found, notice = told(read_dialogues, path)
    assert (list(found), notice) == ([Dialogue(("Buns?", "Six."), ("You run a bakery.",), tools=tools)] * count, "")
    assert holds_dialogues(path)


def test_a_record_may_end_in_a_call():
    call = {"type": "function", "function": {"name": "bake", "arguments": {"trays": 2}}}
    ask, step = {"role": "user", "content": "Bake."}, {"role": "assistant", "content": "", "tool_calls": [call]}
    records = [
        {"messages": [ask, step]},
        {"messages": [ask, step, {"role": "tool", "content": "done"}]},
        {"prompt": [ask], "completion": [step]},
        [{"from": "human", "value": "Bake."}, {"from": "function_call", "value": json.dumps(call["function"])}],
    ]
    found = read_dialogues(records)
    assert list(found) == [Dialogue(("Bake.", ""), tool_steps={1: (step,)})] * 4
    assert '[[{"name": "bake"' in repr(found)


# Every field is used, or is named once


def test_a_label_beside_a_text_is_named(save, told):
    corpus, notice = told(read, save("a.csv", "id,text,label\n1,warm and crisp,1\n2,stale by noon,0\n"))
    assert list(corpus) == ["warm and crisp", "stale by noon"]
    assert notice.count("left out 'label'.") == 1 and "read_dialogues with prompt='{text}'" in notice


def test_one_word_choices_are_named_with_the_call_that_uses_them(told):
    rows = [{"question": "Which rises?", "choices": ["yeast", "salt"], "answer": "A", "correct": 0}]
    found, notice = told(turns, rows)
    assert found == [("Which rises?", "A")]
    assert r"left out 'choices', 'correct'. To use one, pass prompt='{question}\n\n{choices}'" in notice
    assert turns(rows, prompt="{question}\n\n{choices}", response="answer") == [("Which rises?\n\nyeast\nsalt", "A")]


LABELLED = [("the crust was burnt", "oven"), ("my order came late", "van"), ("raw in the middle", "oven")]
LABELLED += [("left at the wrong door", "van")]


@pytest.mark.parametrize(
    "line", ["{0},{1}", "{1},{0}", "{0},{1},2024-03-0{2}"], ids=["text first", "label first", "dated"]
)
@pytest.mark.parametrize("names", [("text", "label"), ("text", "team"), ("complaint", "team")])
def test_a_text_beside_few_values_is_a_question_and_its_label(save, told, names, line):
    header = line.replace("2024-03-0{2}", "date").format(*names)
    path = save("a.csv", "\n".join([header, *(line.format(*row, day) for day, row in enumerate(LABELLED, 1))]))
    found, notice = told(turns, path)
    assert found == LABELLED and "took {!r} as the questions and {!r} as their labels".format(*names) in notice
    assert not holds_dialogues(path)


def test_labels_are_counted_over_the_whole_table():
    rows = [{"text": f"order {number} is late", "team": f"team {number // 300}"} for number in range(600)]
    assert turns(rows)[-1] == ("order 599 is late", "team 1")


def test_two_columns_that_could_be_the_label_are_refused():
    rows = [{"text": text, "team": team, "shop": at // 2} for at, (text, team) in enumerate(LABELLED)]
    with pytest.raises(Error, match="which of 'team', 'shop' holds the labels.*prompt='text', response='team'"):
        read_dialogues(rows)


# People are people


@pytest.mark.parametrize("name", ["Ai", "Agent", "Persona"])
def test_a_person_in_an_export_may_be_named_like_a_bot(save, name):
    said = [("09:00", "Ken", "lunch?"), ("09:01", name, "yes"), ("09:02", "Ken", "noon")]
    said += [("19:00", name, "home?"), ("19:01", "Ken", "soon")]
    lines = save("a.txt", "".join("04/03/2024, {} - {}: {}\n".format(*line) for line in said))
    rows = [{"from": who, "text": text, "date": f"2024-03-04 {time}"} for time, who, text in said]
    rows.insert(2, {"from": name, "text": "pinned a message", "date": "2024-03-04 09:01", "type": "service"})
    for source in lines, rows:
        assert list(read_dialogues(source)) == [Dialogue(("lunch?", "yes", "noon")), Dialogue(("home?", "soon"))]


@pytest.mark.parametrize(
    "line",
    [
        "Se eliminó este mensaje.",
        "Eliminaste este mensaje.",
        "<Multimedia omitido>",
        "Videollamada perdida",
        "Mensagem apagada",
        "Diese Nachricht wurde gelöscht.",
        "Ce message a été supprimé",
        "\u200eこのメッセージは削除されました。",
    ],
)
@pytest.mark.parametrize("edited", ["<Se editó este mensaje.>", "\u200e<This message was edited>", "\u200e<編集済み>"])
def test_whatsapps_own_lines_are_nobodys_words(save, told, line, edited):
    said = ["Luz: ¿vienes?", f"Teo: {line}", f"Teo: ya voy {edited}", "Luz: se eliminó este mensaje sin querer"]
    found, notice = told(turns, save("a.txt", "".join(f"4/3/24, 9:15 - {text}\n" for text in said)))
    assert found == [("¿vienes?", "ya voy", "se eliminó este mensaje sin querer")]
    assert "skipped 1 line that no person wrote" in notice
