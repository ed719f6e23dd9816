import re
from itertools import pairwise

import numpy as np
import pytest

from fastlstm.models import Tagger
from fastlstm.models._data.ragged import RaggedLayout
from fastlstm.models._text.transitions import decode_tags, infer_transitions
from tests.support.assertions import assert_array_equal

SMALL_MODEL_SETTINGS = {"hidden_size": 32, "embedding_size": 32, "random_state": 0}


def test_tagger_uses_context_of_known_and_unknown_words():
    slots = {"arrive": "destination", "leave": "origin"}
    cities, months = ["Beijing", "Oslo", "Lima", "Cairo", "Quito"], ["May", "November", "June"]
    trips = [(v, c, m) for v in slots for c in cities for m in months]
    X = [["I", verb, city, "in", month] for verb, city, month in trips]
    model = Tagger(random_state=0).fit(X, [["O", "O", slots[s[1]], "O", "time"] for s in X])
    for city in ("Beijing", "BEIJING", "Timbuktu"):
        for verb, slot in slots.items():
            tags = model.predict([f"I {verb} {city} in November", []])
            assert tags == [["O", "O", slot, "O", "time"], []]


def test_tagger_encodes_unknown_words_by_shape():
    rng = np.random.default_rng(0)
    endings = rng.integers(3, size=(300, 4))
    stems = ["".join(letters) for letters in rng.choice(list("bcdfghklm"), (1200, 6))]
    X = [[stems.pop() + ["ing", "ed", "42"][e] for e in row] for row in endings]
    assert (
        Tagger(**SMALL_MODEL_SETTINGS).fit(X[:200], endings[:200]).score(X[200:], endings[200:])
        > 0.97
    )


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (["a b"], ["O"], r"y\[0\] has 1 items, expected 2 like X\[0\]"),
        (["a", "b c"], ["O"], "y has 1 sequences, expected 2"),
        (["fly", "to", "Oslo"], ["O", "O", "city"], "may be one sentence or many"),
        ([[]], [[]], "X has 0 tokens"),
        (["a b"], [["O", None]], "missing label None"),
        ("a b", "O O", "expected a list of sentences"),
    ],
)
def test_invalid_sentences_raise_error_that_names_cause(X, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Tagger().fit(X, y)


def test_refit_replaces_vocabulary():
    model = Tagger(epochs=30, random_state=0)
    for words in (["a b", "b a"], ["c d b", "d b c"]):
        tags = [sentence.upper().split() for sentence in words]
        assert model.fit(words, tags).predict(words) == tags


def test_bio_start_constraint_is_inferred_from_training_tags():
    rng = np.random.default_rng(0)
    words = [list(rng.choice(list("abcdef"), 6)) for _ in range(60)]
    tags = [["O"] * (n % 3) + ["B-x", "I-x", "I-x", "I-x"] + ["O"] * (2 - n % 3) for n in range(60)]
    short_sentences = [sentence[:length] for sentence in words for length in (1, 2, 3)]

    def count_invalid_starts(model):
        model.network_[-1].params["bias"] = [0, 3, 0]  # The raw tags now favour I-x.
        pairs = [pair for row in model.predict(short_sentences) for pair in pairwise(["O", *row])]
        return pairs.count(("O", "I-x"))

    model = Tagger(epochs=1, random_state=0)
    assert count_invalid_starts(model.fit(words, tags)) == 0
    assert count_invalid_starts(model.fit([*words, ["a"]], [*tags, ["I-x"]])) > 0


SCHEMES = {
    "BIOES": ["O", "S-a", "B-a E-a", "B-a I-a E-a", "S-b", "B-b I-b I-b E-b"],
    "BILOU": ["O", "U-a", "B-a L-a", "B-a I-a L-a", "U-b", "B-b I-b I-b L-b"],
    "BMES": ["S", "B E", "B M E"],
    "typed BMES": ["O", "S_a", "B_a M_a E_a", "B_b M_b E_b"],
}
WELL_FORMED_SPANS_PATTERN = re.compile(r"(O |[SU]\S* |B(\S*) ([IM]\2 )*[EL]\2 )*")


def is_well_formed(tags):
    return bool(WELL_FORMED_SPANS_PATTERN.fullmatch("".join(f"{tag} " for tag in tags)))


def fit_on_random_words(tags):
    rng = np.random.default_rng(0)
    words = [list(rng.choice(list("abcdef"), len(row.split()))) for row in tags]
    return Tagger(epochs=1, **SMALL_MODEL_SETTINGS).fit(words, tags)


def predict_random_sentences(model):
    rng = np.random.default_rng(1)
    return model.predict([list(rng.choice(list("abcdef"), size)) for size in [*range(8)] * 30])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_predicted_spans_are_well_formed(scheme):
    model = fit_on_random_words(SCHEMES[scheme])
    assert all(map(is_well_formed, predict_random_sentences(model)))
    model.allowed_transitions_ = None
    assert not all(map(is_well_formed, predict_random_sentences(model)))


def test_unclosed_training_span_disables_end_constraint():
    model = fit_on_random_words([*SCHEMES["BMES"], "B M"])
    assert model.allowed_transitions_ is None


def test_decoding_returns_most_probable_well_formed_path():
    classes = np.array(["B", "E", "M", "S"])
    allowed = infer_transitions(classes, np.array([0, 2, 1, 3]), RaggedLayout([4]))
    paths = np.array([path for path in np.ndindex(4, 4, 4, 4) if is_well_formed(classes[[*path]])])
    for logits in np.random.default_rng(0).normal(size=(20, 4, 4)):
        expected = paths[logits[np.arange(4), paths].sum(1).argmax()]
        assert_array_equal(decode_tags(logits, RaggedLayout([4]), allowed), expected)


def test_sentence_without_well_formed_path_gets_most_probable_tags():
    model = fit_on_random_words(["B E", "B E B E"])
    expected = model.classes_[model.predict_proba(["a b c"])[0].argmax(1)]
    assert model.predict(["a b c"]) == [expected.tolist()]
