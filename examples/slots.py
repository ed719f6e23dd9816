"""Tags each word with its slot. Without files, it labels origins, destinations and times."""

import argparse
import random
from pathlib import Path

from fastlstm.models import Tagger

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="*", help="two text files: sentences, and their tags, by line")
parser.add_argument(
    "--try", dest="queries", metavar="SENTENCE", action="append", help="a sentence to tag"
)
parser.add_argument("--epochs", type=int)
parser.add_argument("--encoding", default="utf-8-sig", help="such as utf-16 or cp1252")
options = parser.parse_args()

if len(options.files) == 2:
    try:
        texts = [Path(name).read_text(options.encoding) for name in options.files]
    except (OSError, UnicodeError, LookupError) as error:
        parser.error(f"{error}. Check the paths and --encoding.")
    sentences, tags = (text.rstrip().split("\n") for text in texts)
    queries = sentences[:3]
elif options.files:
    parser.error(f"the number of files is {len(options.files)}, expected 2 or 0")
else:
    rng = random.Random(0)
    cities = ["Beijing", "Taipei", "Oslo", "Lima", "Cairo", "Quito", "Perth", "Accra"]
    slot_by_verb = {
        "arrive": "destination",
        "reach": "destination",
        "leave": "origin",
        "depart": "origin",
    }
    sentences, tags = [], []
    for verb in rng.choices(list(slot_by_verb), k=100):
        month = rng.choice(["March", "June", "November"])
        sentences.append(f"I {verb} {rng.choice(cities)} in {month}")
        tags.append(f"O O {slot_by_verb[verb]} O time")
    queries = ["I arrive Beijing in November", "I leave Beijing in November", "I leave Rome in May"]

model = Tagger(epochs=options.epochs, random_state=0).fit(sentences, tags)
for sentence in options.queries or queries:
    (predicted_tags,) = model.predict([sentence])
    print(*(f"{word}/{tag}" for word, tag in zip(sentence.split(), predicted_tags, strict=True)))
