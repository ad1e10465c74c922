"""One run in one folder: writing it, carrying it on, reading it and scoring it."""
