"""`refold run` puts this folder on the path of a script, and so of every process that it starts."""

from refold.mx import install

install()
