"""A CNN + LSTM that classifies the direction in which a spot moves in short noisy videos.

A single frame does not determine the direction: the convolutions encode each frame, and the LSTM
combines them over time. Both are trained end to end. The clips have different lengths.

    python examples/torch_cnn_lstm.py
"""

import argparse

import torch
from torch import nn

import fastlstm.torch

FRAME_SIZE = 16
MIN_FRAMES = 5
MAX_FRAMES = 10
VELOCITIES = torch.tensor([[0.0, 0.7], [0.0, -0.7], [0.7, 0.0], [-0.7, 0.0]])


def make_clips(clip_count):
    """Returns frames (clips, time, 1, height, width), each clip's length, and its direction."""
    directions = torch.randint(len(VELOCITIES), (clip_count,))
    lengths = torch.randint(MIN_FRAMES, MAX_FRAMES + 1, (clip_count,))
    midpoints = FRAME_SIZE * (0.25 + 0.5 * torch.rand(clip_count, 1, 2))
    time = torch.arange(MAX_FRAMES) - lengths[:, None] / 2
    centres = midpoints + time[..., None] * VELOCITIES[directions, None]
    rows, columns = torch.exp(-((torch.arange(FRAME_SIZE) - centres[..., None]) ** 2) / 4).unbind(2)
    frames = rows[..., :, None] * columns[..., None, :]
    return (frames + 0.1 * torch.randn_like(frames)).unsqueeze(2), lengths, directions


class ClipClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.frame_encoder = nn.Sequential(
            nn.Conv2d(1, 8, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.lstm = fastlstm.torch.LSTM(
            16 * (FRAME_SIZE // 4) ** 2, 64, batch_first=True, layer_norm=True
        )
        self.head = nn.Linear(64, len(VELOCITIES))

    def forward(self, frames, lengths):
        features = self.frame_encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        _, (h, _) = self.lstm(features, lengths=lengths)  # h is the state at each clip's length.
        return self.head(h[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400, help="number of training steps")
    update_count = parser.parse_args().steps

    torch.manual_seed(0)
    model = ClipClassifier()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for update in range(1, update_count + 1):
        frames, lengths, directions = make_clips(32)
        loss = nn.functional.cross_entropy(model(frames, lengths), directions)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 50 == 0:
            print(f"update {update}: loss {loss.item():.3f}")

    frames, lengths, directions = make_clips(1000)
    with torch.inference_mode():
        accuracy = (model.eval()(frames, lengths).argmax(1) == directions).float().mean()
    print(f"accuracy on new clips: {accuracy:.3f}")


if __name__ == "__main__":
    main()
