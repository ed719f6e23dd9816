"""Trains sb3-contrib's RecurrentPPO with a policy whose LSTMs reset inside one call."""

from sb3_contrib import RecurrentPPO
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3.common.env_util import make_vec_env

import fastlstm.torch


class FastPolicy(MlpLstmPolicy):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        fastlstm.torch.accelerate(self)

    @staticmethod
    def _process_sequence(features, lstm_states, episode_starts, lstm):
        """Replaces the base method, which loops over steps if an episode starts in the batch."""
        batch_size = lstm_states[0].shape[1]
        x = features.reshape(batch_size, -1, lstm.input_size).swapaxes(0, 1)
        y, lstm_states = lstm(x, lstm_states, reset=episode_starts.reshape(batch_size, -1).T)
        return y.swapaxes(0, 1).flatten(0, 1), lstm_states


if __name__ == "__main__":
    RecurrentPPO(FastPolicy, make_vec_env("CartPole-v1", 4), verbose=1).learn(10_000)
