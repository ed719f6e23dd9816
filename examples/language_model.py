"""Trains a language model and samples from it. Without a file, it uses Python's help topics."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from fastlstm.models import LanguageModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="plain text")
parser.add_argument("--encoding", default="utf-8-sig", help="such as utf-16 or cp1252")
parser.add_argument("--level", choices=["char", "word"], default="char")
parser.add_argument("--prompt", default="The ")
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()

if options.file:
    try:
        text = Path(options.file).read_text(options.encoding)
    except (OSError, UnicodeError, LookupError) as error:
        parser.error(f"{error}. Check the path and --encoding.")
else:
    text = "\n".join(topics.values())
split_index = len(text) * 9 // 10
model = LanguageModel(level=options.level, epochs=options.epochs, random_state=0).fit(
    text[:split_index]
)
print(f"Perplexity of the last tenth: {model.perplexity(text[split_index:]):.2f}\n")
print(model.sample(300, options.prompt, temperature=0.7, random_state=0))
