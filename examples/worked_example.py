"""A character model built from layers: batch size 64, 20 steps, input size 200, hidden size 128.

Without a file, it trains on Python's help topics.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import fastlstm
from fastlstm import nn

BATCH_SIZE = 64
STEP_COUNT = 20
INPUT_SIZE = 200
HIDDEN_SIZE = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="UTF-8 text")
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

text = Path(options.file).read_text("utf-8-sig") if options.file else "\n".join(topics.values())
min_length = BATCH_SIZE * (STEP_COUNT + 1)
if len(text) < min_length:
    parser.error(f"the text has {len(text)} characters, expected {min_length} or more")
vocabulary, tokens = np.unique(list(text), return_inverse=True)
# Each sequence of the batch is one contiguous 64th of the text.
sequences = tokens[: len(tokens) // BATCH_SIZE * BATCH_SIZE].reshape(BATCH_SIZE, -1)

embedding = nn.Embedding(len(vocabulary), INPUT_SIZE, seed=0)  # (64, 20) -> (64, 20, 200)
lstm = fastlstm.LSTM(INPUT_SIZE, HIDDEN_SIZE, batch_first=True, seed=1)  # -> (64, 20, 128)
head = nn.Linear(HIDDEN_SIZE, len(vocabulary), seed=2)  # -> (64, 20, characters)
model = nn.Sequential(embedding, lstm, head)
optimizer = nn.Adam(model, lr=0.005)
print(lstm.summary())

for epoch in range(1, options.epochs + 1):
    state = None
    losses = []
    for start in range(0, sequences.shape[1] - STEP_COUNT, STEP_COUNT):
        x = sequences[:, start : start + STEP_COUNT]
        targets = sequences[:, start + 1 : start + STEP_COUNT + 1]
        # Truncated backpropagation: the state carries over between batches, but not its gradient.
        logits, state, tape = model.forward(x, state)
        loss, d_logits = nn.cross_entropy(logits, targets)
        grads = model.backward(tape, d_logits)
        nn.clip_grad_norm(grads, 1.0)
        optimizer.step(grads)
        losses.append(loss)
    print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

rng = np.random.default_rng(0)
stream = lstm.stream()
token = tokens[0]
for _ in range(300):
    probabilities = nn.softmax(head(stream.step(embedding(token))).astype(float))
    token = rng.choice(len(vocabulary), p=probabilities)
    print(vocabulary[token], end="")
print()
