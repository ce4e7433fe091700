"""GPT-2 folders with other tokenizers than OpenAI's, each built here and compared with transformers."""

import json
from pathlib import Path

import families
import pytest
import tiny
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import gpt2nb
from gpt2nb.batching.tokens import tokenize
from gpt2nb.data.corpus import read
from gpt2nb.model.folder import model_files

TEXTS = ["the owl sees newt", "badger waits for the heron again. the fox", "a fox"]
LAYOUTS = {}


def layout(build):
    LAYOUTS[build.__name__] = build
    return build


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), "utf-8")


def byte_pairs(special):
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(tiny.RECORDS, 290, special_tokens=special, show_progress=False)
    return made


@layout
def sentencepiece(folder):
    made = tokenizers.Tokenizer(models.Unigram())
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    made.decoder = decoders.Metaspace()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    trainer = trainers.UnigramTrainer(vocab_size=60, special_tokens=[*special.values()], unk_token="<unk>")
    made.train_from_iterator(tiny.TEXT, trainer)
    made.save(str(folder / "tokenizer.json"))
    write(folder, tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast", **special})


@layout
def with_a_start_token(folder):
    made = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    trainer = trainers.BpeTrainer(vocab_size=45, special_tokens=["<unk>", "<s>", "</s>"], max_token_length=3)
    made.train_from_iterator(tiny.TEXT, trainer)
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    write(folder, tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast", **special})


@layout
def vocabulary_and_merges_with_their_own_ends(folder):
    byte_pairs(["<s>", "<pad>", "</s>", "<unk>"]).save_model(str(folder))
    special = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "pad_token": "<pad>", "unk_token": "<unk>"}
    write(folder, special_tokens_map=special, tokenizer_config={"add_prefix_space": True})


@layout
def an_end_beyond_the_embeddings(folder):
    """As german-gpt2 was published."""
    made = byte_pairs(["<s>", "<pad>", "</s>"])
    made.add_special_tokens(["<|endoftext|>"])
    made.save(str(folder / "tokenizer.json"))
    write(folder, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    return made.get_vocab_size() - 1


@layout
def an_end_that_the_user_added(folder):
    from transformers import AutoTokenizer

    made = AutoTokenizer.from_pretrained(tiny.model().save("plain"))
    made.add_special_tokens({"eos_token": "<end>", "pad_token": "<pad>"})
    made.save_pretrained(folder)


@layout
def bert(folder):
    made = tokenizers.BertWordPieceTokenizer()
    made.train_from_iterator(tiny.TEXT, 60, min_frequency=1, show_progress=False)
    made.save_model(str(folder))
    write(folder, tokenizer_config={"tokenizer_class": "BertTokenizer", "do_lower_case": True})


def build(name):
    """The folder, transformers' tokenizer for it, and the bytes of the tokenizer's files."""
    from transformers import AutoTokenizer, GPT2Config

    folder = Path(name)
    folder.mkdir()
    size = LAYOUTS[name](folder)
    files = {each.name: each.read_bytes() for each in folder.iterdir()}
    GPT2Config().save_pretrained(folder)
    theirs = AutoTokenizer.from_pretrained(folder)
    module = tiny.module(vocab_size=size or len(theirs))
    for file in ("config.json", "model.safetensors"):
        (folder / file).write_bytes(b"".join(model_files(module, tiny.tokenizer())[file]))
    return folder, theirs, files


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.filterwarnings("ignore:The model has no embedding for 1 added token")
def test_ids_text_and_files_are_the_folders_own(name):
    from transformers import AutoTokenizer

    folder, theirs, files = build(name)
    end = theirs.sep_token_id if name == "bert" else theirs.eos_token_id
    wanted = theirs.encode(TEXTS[0], add_special_tokens=False)
    run = tiny.finetune(data=TEXTS[:1] * 16, start=folder, steps=40, lr=0.01, validation=0)
    saved = run.model.save("saved")
    assert {file: (saved / file).read_bytes() for file in files} == files
    again = AutoTokenizer.from_pretrained(saved)
    net = families.theirs(saved)
    model = gpt2nb.load(saved)
    assert type(again) is type(theirs) and len(again) == len(theirs) == len(model.tokenizer)
    assert (net.config.eos_token_id, net.config.pad_token_id) == (end, theirs.pad_token_id)
    for text in TEXTS:
        ids = theirs.encode(text)[:-1] if name == "bert" else theirs.encode(text)
        assert model.tokenizer.opened(model.tokenizer.encode(text)) == ids == again.encode(text)[: len(ids)]

    prompt = model.tokenizer.decode([model.tokenizer.start_id]) + "the owl"
    assert "".join(model.stream(prompt, temperature=0)) == " sees newt"
    assert model.generate(f"{prompt} ", temperature=0) == "sees newt"
    ids = torch.tensor([theirs.encode(prompt, add_special_tokens=False)])
    written = net.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False)
    assert written[0, 1:].tolist() == [*wanted, end]


@pytest.mark.parametrize("name", ["sentencepiece", "with_a_start_token", "vocabulary_and_merges_with_their_own_ends"])
def test_a_long_text_gets_the_ids_of_the_whole(name, monkeypatch):
    folder, theirs, _ = build(name)
    monkeypatch.setattr("gpt2nb.batching.tokens.CHUNK", 50)
    wanted = theirs.encode(tiny.TEXT[0], add_special_tokens=False)
    ids = tokenize(read(tiny.TEXT), gpt2nb.load(folder).tokenizer).ids.tolist()
    assert ids[1 : len(wanted) + 2] == [*wanted, theirs.eos_token_id]


def test_records_lie_between_the_declared_start_and_end():
    tokenizer = gpt2nb.load(build("with_a_start_token")[0]).tokenizer
    ids = tokenize(read(["owl", "fox"]), tokenizer).ids.tolist()
    assert ids[:-1] == [1, *tokenizer.encode("owl"), 2, 1, *tokenizer.encode("fox"), 2]


@pytest.mark.parametrize("name", ["sentencepiece", "an_end_that_the_user_added", "bert"])
def test_added_tokens_reach_transformers(name):
    from transformers import AutoTokenizer

    model = gpt2nb.load(build(name)[0])
    (new,) = model.add_tokens("<poem>")
    ids = model.tokenizer.encode("<poem>the owl")
    assert ids[0] == new and gpt2nb.load(model.save("grown")).tokenizer.encode("<poem>the owl") == ids
    assert AutoTokenizer.from_pretrained("grown").encode("<poem>the owl", add_special_tokens=False) == ids


def test_saving_over_another_layout_leaves_none_of_its_files():
    folder = build("vocabulary_and_merges_with_their_own_ends")[0]
    tiny.model().save(folder)
    assert gpt2nb.load(folder).tokenizer.encode("owl<|endoftext|>") == tiny.tokenizer().encode("owl<|endoftext|>")
    assert gpt2nb.load(folder).tokenizer.eos_id == 256


def test_another_declared_end_token_is_another_run():
    folder = build("an_end_that_the_user_added")[0]
    first = tiny.finetune(start=folder, on_event=tiny.stop_at(3))
    families.edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    run = tiny.finetune(start=folder)
    assert run.out != first.out and (first.model.tokenizer.eos_id, run.model.tokenizer.eos_id) == (257, 256)


def test_a_sentencepiece_model_alone_is_explained():
    folder = tiny.model().save("folder")
    (folder / "tokenizer.json").rename(folder / "spiece.model")
    with pytest.raises(gpt2nb.Error, match="sentencepiece.*save_pretrained"):
        gpt2nb.load(folder)
