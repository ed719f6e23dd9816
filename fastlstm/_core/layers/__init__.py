"""The NumPy layers: LSTM, GRU and RNN, with their streams, tapes and quantized copies."""
