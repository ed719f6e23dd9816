"""The semantics of Keras's recurrent layers, shared by `fastlstm.keras` and `fastlstm.interop`.

This package imports neither of them, nor Keras. A function that operates on the tensors of any
framework takes a NumPy-like namespace as `ops`: `numpy` or `keras.ops`.
"""
