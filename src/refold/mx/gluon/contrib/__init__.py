"""`gluon.contrib`. Each part is imported when it is first used."""
