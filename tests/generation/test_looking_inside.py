"""Tokens, probabilities, losses, attention and the newer sampling options, against transformers."""

import math

import pytest
import tiny
import torch

import gpt2nb
from gpt2nb.generation.sampling import Sampling

transformers = pytest.importorskip("transformers")
TEXT = "the owl sees the owl s"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model = tiny.model(scale_attn_by_inverse_layer_idx=True)
    with torch.no_grad():
        for block in model.module.blocks:
            block.attn.c_attn.weight *= 5  # so that attention is far from even
    folder = model.save(tmp_path_factory.mktemp("model"))
    return model, transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def row(text):
    return torch.tensor([tiny.tokenizer().encode(text)])


def assert_likeliest(pairs, probabilities, k):
    chances, ids = probabilities.topk(min(k, int((probabilities > 0).sum())))
    assert [piece or "\ufffd" for piece, _ in pairs] == [tiny.tokenizer().decode([each]) for each in ids]
    assert [chance for _, chance in pairs] == pytest.approx(chances.tolist(), abs=1e-5)


@pytest.fixture(scope="module")
def with_real_tokens(tokenizer):
    return gpt2nb.LanguageModel(tiny.module(vocab_size=len(tokenizer)), tokenizer)


def test_tokens_are_those_of_transformers(with_real_tokens):
    theirs = transformers.AutoTokenizer.from_pretrained("distilgpt2")
    text = "Unflappable, isn't it?\n<|endoftext|> So"
    assert with_real_tokens.tokens(text) == [theirs.decode([each]) for each in theirs.encode(text)]


@pytest.mark.parametrize("text", ["", "a 🤗!", "日本語のテキスト", "a \ufffd\ufffd é\ufffd"])
def test_tokens_join_to_the_text_even_where_they_cut_characters(with_real_tokens, text):
    for model in (with_real_tokens, tiny.model()):
        assert "".join(model.tokens(text)) == text and len(model.tokens(text)) == len(model.tokenizer.encode(text))


@torch.no_grad()
def test_plain_values_are_those_of_transformers(pair):
    model, theirs = pair
    ids = row(TEXT)
    output = theirs(ids, output_attentions=True, output_hidden_states=True)
    assert_likeliest(model.next_tokens(TEXT), output.logits[0, -1].softmax(0), 10)
    torch.testing.assert_close(model.attention(TEXT), torch.cat(output.attentions))
    pieces, losses = zip(*model.surprise(TEXT))
    wanted = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:], reduction="none")
    assert pieces == tuple(TEXT[1:]) and losses == pytest.approx(wanted.tolist(), abs=1e-5)
    early = theirs.lm_head(theirs.transformer.ln_f(output.hidden_states[1]))
    for guesses, logits in zip(model.inspect(ids[0].tolist()).guesses, (early, output.logits), strict=True):
        assert_likeliest(guesses[-1:], logits[0, -1].softmax(0), 1)


@pytest.mark.parametrize("length", [2, 64, 65, 150])
def test_mean_surprise_is_the_log_of_the_perplexity_at_any_length(length):
    model = tiny.model()
    text = tiny.TEXT[0][:length]
    losses = [loss for _, loss in model.surprise(text)]
    assert sum(losses) / len(losses) == pytest.approx(math.log(model.perplexity(text)), abs=1e-5)
    assert model.next_tokens(text, 1)[0][0].rstrip("\ufffd") == model.generate(text, temperature=0, max_new_tokens=1)


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.5},
        {"min_p": 0.3, "top_k": 0, "temperature": 1.3},
        {"min_p": 0.2, "top_p": 0.9, "repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 3, "top_k": 0},
        {"no_repeat_ngram_size": 1, "min_new_tokens": 1, "top_k": 0},
    ],
)
def test_with_options_the_next_tokens_are_what_transformers_draws_from(pair, options):
    model, theirs = pair
    asked = {"temperature": 0.8, "top_k": 50, "max_new_tokens": 1} | options
    output = theirs.generate(row(TEXT), do_sample=True, output_scores=True, return_dict_in_generate=True, **asked)
    assert_likeliest(model.next_tokens(TEXT, k=300, **options), output.scores[0][0].softmax(0), 300)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_no_repeats_as_in_transformers(pair, size):
    model, theirs = pair
    wanted = theirs.generate(row(TEXT), do_sample=False, max_new_tokens=30, no_repeat_ngram_size=size)[0, len(TEXT) :]
    text = model.generate(TEXT, temperature=0, max_new_tokens=30, no_repeat_ngram_size=size)
    assert text == model.tokenizer.decode(wanted).removesuffix("<|endoftext|>")
    assert text != model.generate(TEXT, temperature=0, max_new_tokens=30)


def test_a_model_that_wants_to_stop_writes_exactly_the_least():
    model = tiny.model()
    with torch.no_grad():
        model.module.transformer.ln_f.weight.zero_()
        model.module.transformer.ln_f.bias.fill_(1)
        model.module.output_weight[model.tokenizer.eos_id] = 2
        model.module.output_weight[model.tokenizer.encode("x")] = 1
    assert model.generate("a") == ""
    assert model.generate(["a", "b" * 60], min_new_tokens=70) == ["x" * 70] * 2
    assert model.chat("a", min_new_tokens=5) == "x" * 5


def test_the_text_ends_when_every_token_is_banned():
    sampling = Sampling(no_repeat_ngram_size=1)
    assert sampling.choose(torch.zeros(3), [0, 1, 2], 0, [2], torch.Generator()) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.attention("a" * 65), "1 to 64 tokens"),
        (lambda model: model.attention(""), "1 to 64 tokens"),
        (lambda model: model.tokens(["a"]), "Only a string"),
        (lambda model: model.next_tokens("a", k=0), "k must be"),
        (lambda model: model.next_tokens("a", min_p=2), "min_p must be"),
        (lambda model: model.generate("a", no_repeat_ngram_size=-1), "no_repeat_ngram_size must be"),
        (lambda model: model.generate("a", min_new_tokens=101), "Raise max_new_tokens"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(gpt2nb.Error, match=message):
        call(tiny.model())
