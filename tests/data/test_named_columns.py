"""What the user names is taken as it is: no other column changes the result. All samples are model-written."""

import csv
import io
import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpt2nb import read, read_dialogues
from gpt2nb.data.turns import Dialogue

pytestmark = pytest.mark.filterwarnings("ignore::gpt2nb.errors.Notice")

PAIRS = [("Win a toaster, reply now", "spam"), ("See you at six", "ham"), ("Is the oven on?", "ham")]
# Names that mean something to a reader when no column is named, and other spellings of those that are.
TELLING = """label weight correct helpful train rejected chosen system persona tools reasoning history context input
instruction messages conversations text prompt response answers role speaker date parent_id columns data id
SMS Sms_ labeltext Label-Text sms.text 0 1""".split()  # noqa: SIM905

MESSAGES = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Please."}]
letters = st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('\n\t,;|"')
names = st.sampled_from(TELLING) | st.text(letters, max_size=8)
scalars = st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | st.text(letters, max_size=12)
scalars |= st.sampled_from(["false", "thumbs_down", "sms", "a sentence; of several, plain words", json.dumps(MESSAGES)])
values = st.recursive(
    scalars | st.just(MESSAGES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names | st.just("sms"), inner, max_size=3),
    max_leaves=4,
)


def as_csv(rows):
    file = io.StringIO()
    csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return file.getvalue()


def sources(rows, folder):
    """The same table in each form."""
    yield rows
    yield {name: [row[name] for row in rows] for name in rows[0]}
    files = {"a.csv": as_csv(rows), "a.json": json.dumps(rows), "a.jsonl": "\n".join(map(json.dumps, rows))}
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
        yield folder / name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("named")


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(names, st.lists(values, min_size=1, max_size=len(PAIRS)), st.booleans())
def test_an_unrelated_column_never_changes_the_result(folder, name, cells, comes_first):
    assume(name.strip() not in ("sms", "label_text"))
    assume(comes_first or name.strip())  # cells under no name at the end of a row are text that a comma spilled
    pairs = PAIRS[: len(cells)]
    rows = []
    for (sms, label), cell in zip(pairs, cells):
        named = {"sms": sms, "label_text": label}
        rows.append({name: cell} | named if comes_first else named | {name: cell})
    for source in sources(rows, folder):
        assert list(read_dialogues(source, prompt="sms", response="label_text")) == list(map(Dialogue, pairs))
        assert list(read(source, column="sms")) == [sms for sms, _ in pairs]
        assert list(read(source, template="{sms}: {label_text}")) == [": ".join(pair) for pair in pairs]


def test_each_other_column_is_named_instead(told):
    rows = [{"sms": sms, "label_text": label, "label": label == "spam", "system": "Sort it."} for sms, label in PAIRS]
    found, notice = told(read_dialogues, rows, prompt="sms", response="label_text")
    assert list(found) == list(map(Dialogue, PAIRS)) and "left out 'label', 'system'." in notice


def test_a_prompt_that_is_not_named_comes_with_its_system_prompt():
    rows = [{"question": "Tea?", "says": "Please.", "system": "Be kind.", "label": False}]
    assert list(read_dialogues(rows, response="says")) == [Dialogue(("Tea?", "Please."), ("Be kind.",))]


def test_a_lone_record_needs_no_text_in_its_named_columns():
    record = {"asks": ["Two buns.", "A couple."], "order": {"buns": 2}}
    expected = [Dialogue((ask, '{"buns": 2}')) for ask in record["asks"]]
    assert list(read_dialogues(record, prompt="asks", response="order")) == expected
    as_pandas_writes = {"asks": {"0": "Two buns."}, "order": {"0": "2"}}
    assert list(read_dialogues(as_pandas_writes, prompt="asks", response="order")) == [Dialogue(("Two buns.", "2"))]
