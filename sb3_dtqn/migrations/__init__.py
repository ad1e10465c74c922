"""Support for the files of earlier releases. It imports no other part of the package, so any part can use it."""
