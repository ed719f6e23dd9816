# Early releases of Cython 3 need this file for `from fastlstm cimport capi`.
