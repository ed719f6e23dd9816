"""Build with `python setup.py build_ext --inplace`."""

from Cython.Build import cythonize
from setuptools import Extension, setup

import fastlstm

extension = Extension("feedback", ["feedback.pyx"], include_dirs=[fastlstm.get_include()])
setup(ext_modules=cythonize([extension], language_level=3))
