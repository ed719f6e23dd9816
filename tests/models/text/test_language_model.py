import numpy as np
import pytest

from fastlstm.models import LanguageModel

SMALL_MODEL_SETTINGS = {"hidden_size": 32, "embedding_size": 32, "random_state": 0}


def test_state_persists_across_truncation_boundaries():
    line = "a" * 7 + "\n"
    model = LanguageModel(
        steps=4, batch_size=3, epochs=30, early_stopping=False, **SMALL_MODEL_SETTINGS
    ).fit(line * 201)
    assert model.perplexity(line * 50) < 1.05
    assert model.sample(2 * 8 - 3, line + "aaa", temperature=0) == line * 3


def test_perplexity_of_random_letters_is_alphabet_size():
    text = "".join(np.random.default_rng(0).choice(list("abcd"), 24_000))
    model = LanguageModel(**SMALL_MODEL_SETTINGS).fit(text[:20_000])
    assert model.perplexity(text[20_000:]) == pytest.approx(4, abs=0.05)
    assert np.isfinite(model.perplexity("é"))


def test_samples_follow_learned_distribution():
    text = "".join(np.random.default_rng(0).choice(list("ab"), 20_000, p=[0.8, 0.2]))
    model = LanguageModel(epochs=10, **SMALL_MODEL_SETTINGS).fit(text)
    assert model.sample(3000, random_state=0).count("a") / 3000 == pytest.approx(0.8, abs=0.03)
    assert model.sample(50, random_state=1) == model.sample(50, random_state=1)


def test_sampled_words_are_joined_with_their_punctuation():
    lines = ["The cat sat, and didn't move.", "A naïve dog ran!"]
    model = LanguageModel(level="word", **SMALL_MODEL_SETTINGS).fit(lines * 100)
    assert model.sample(13, "The cat", temperature=0) == f"{lines[0]}\n{lines[1]}\n"


def test_crlf_and_byte_order_mark_do_not_affect_fit():
    lf_model, crlf_model = (
        LanguageModel(epochs=2, **SMALL_MODEL_SETTINGS).fit(text)
        for text in ("ab\n" * 50, "\ufeff" + "ab\r\n" * 50)
    )
    assert crlf_model.network_.params == lf_model.network_.params


def test_bidirectional_language_model_is_rejected():
    with pytest.raises(ValueError, match="bidirectional is True, expected False"):
        LanguageModel(bidirectional=True).fit("abc")


@pytest.mark.parametrize(("letters", "width"), [(3, 32), (50, 51), (300, 200)])
def test_embedding_size_is_limited_by_vocabulary(letters, width):
    model = LanguageModel(epochs=1, hidden_size=4).fit("".join(map(chr, range(65, 65 + letters))))
    assert model.network_[0].params["weight"].shape == (letters + 1, width)


CHORDS = ["F#:dim", "C:maj", "(", "no chord", "."]


@pytest.mark.parametrize("level", ["char", "word"])
def test_token_lists_are_kept_in_fit_score_and_sample(level):
    model = LanguageModel(level=level, epochs=15, **SMALL_MODEL_SETTINGS).fit([CHORDS] * 100)
    line = " ".join(CHORDS) + "\n"
    assert model.level_ == "token"
    assert set(model.vocabulary_) == {*CHORDS, "\n"}
    assert model.perplexity([CHORDS] * 5) < 1.1
    assert model.score(line * 5) == model.score([CHORDS] * 5) == model.score(np.array([CHORDS] * 5))
    assert model.sample(10, "F#:dim C:maj", temperature=0) == line * 2
    assert model.sample(1, "F#:dim C:maj ( no chord", temperature=0) == line.strip()
    assert model.sample(5, CHORDS[:1], temperature=0) == [*CHORDS, "\n"]


def test_strings_among_token_lists_are_split_only_at_whitespace():
    model = LanguageModel(epochs=1, **SMALL_MODEL_SETTINGS).fit([["C", 7], "F#:dim C\r\n"])
    assert model.vocabulary_ == ["C", "\n", "7", "F#:dim"]


@pytest.mark.parametrize("level", ["char", "word"])
def test_model_of_strings_scores_token_list_as_its_joined_line(level):
    model = LanguageModel(level=level, epochs=1, **SMALL_MODEL_SETTINGS).fit("to be, or not\n" * 5)
    assert model.score([["to", "be,"]]) == model.score("to be,\n")
    with pytest.raises(TypeError, match="prompt is a list"):
        model.sample(prompt=["to"])
