"""Recurrent layers: RNN, LSTM and SVDF."""
