"""A prompt plus its completion is the text that their tokens spell, wherever a sample is cut."""

import random

import pytest
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from batchgen.engine.stops import StopRules
from batchgen.prompts.detokenizer import Detokenizer
from batchgen.settings import EDITION, Recipe
from random_models import byte_tokenizer
from real_model import NAME
from row_prompts import sentencepiece_tokenizer

WORDS = [" the", " is", "he", " ", "  ", "\n", " .", " n't", "é", "世界", "🙂", "\t"]
TOKENIZERS = {
    "bytes": byte_tokenizer,
    "SentencePiece": sentencepiece_tokenizer,
    "SmolLM2": lambda: AutoTokenizer.from_pretrained(NAME),
}


def detokenizer(tokenizer, **settings):
    return Detokenizer(tokenizer, Recipe(max_model_len=99, edition=EDITION, **settings))


def bytes_of(piece, name):
    """What a piece of the vocabulary stands for, read from its spelling."""
    if name == "SentencePiece":
        is_byte = piece.startswith("<0x")
        return bytes.fromhex(piece[3:5]) if is_byte else piece.replace("▁", " ").encode()
    # Printable bytes stand for themselves, and the others are numbered from 256.
    others = [b for b in range(256) if chr(b) not in pre_tokenizers.ByteLevel.alphabet()]
    return bytes(others[ord(c) - 256] if ord(c) > 255 else ord(c) for c in piece)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_sample_cut_at_any_token_decodes_to_what_its_tokens_spell(name):
    rng, tokenizer = random.Random(0), TOKENIZERS[name]()
    subject = detokenizer(tokenizer)
    for _ in range(12):
        tokens = tokenizer.encode("".join(rng.choices(WORDS, k=9)), add_special_tokens=False)
        spelled = [bytes_of(piece, name) for piece in tokenizer.convert_ids_to_tokens(tokens)]
        start = rng.choice([i for i, data in enumerate(spelled) if data[0] & 0xC0 != 0x80])
        for end in range(start, len(tokens) + 1):
            text = b"".join(spelled[start:end]).decode(errors="replace")
            sample = tokens[start:end]
            sample.insert(rng.randint(0, len(sample)), tokenizer.bos_token_id)
            assert subject.decode(sample) == text
            assert subject.decode(subject.encode(text)) == text.removesuffix("\ufffd")


def test_a_stop_string_may_be_the_space_that_opens_a_completion():
    tokenizer = sentencepiece_tokenizer()
    stops = StopRules((), (" is",), detokenizer(tokenizer).decode)
    tokens = tokenizer.convert_tokens_to_ids(["▁is", "▁the"])
    assert stops.find_string(tokens, False)[0] == 1 and stops.text(tokens) == ""


@pytest.mark.parametrize(("keep", "text"), [(False, "ab<turn>"), (True, "a<turn>b<turn>")])
def test_special_tokens_are_kept_on_request_but_never_the_end_token(keep, text):
    tokenizer = byte_tokenizer()
    subject = detokenizer(tokenizer, keep_special_tokens=keep, end_tokens=(1,))
    tokens = tokenizer.encode("a<turn>b", add_special_tokens=False)
    tokens += tokenizer.convert_tokens_to_ids(list("<turn>"))
    assert StopRules((1,), (), subject.decode).text([*tokens, 1]) == text
    assert subject.decode(subject.encode(text)) == text


def test_it_tells_which_special_tokens_a_stop_string_could_never_see():
    tokenizer = byte_tokenizer()
    subject = detokenizer(tokenizer, end_tokens=(tokenizer.eos_token_id,))
    assert [subject.hides(text) for text in ("<turn>", "</s>", "a")] == [True, False, False]
    assert not detokenizer(tokenizer, keep_special_tokens=True).hides("<turn>")
