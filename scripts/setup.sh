# Sourced by the other scripts: makes .venv if needed, installs the tested versions into it and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv}
if [ ! -x "$VENV/bin/pip" ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit("The pinned versions need Python 3.11 or newer: set PYTHON" if sys.version_info < (3, 11) else 0)'
    "${PYTHON:-python3}" -m venv "$VENV"
fi
. "$VENV/bin/activate"
if ! cat pyproject.toml constraints.txt | cmp -s - "$VENV/installed"; then
    echo "Installing into $VENV"
    pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt --editable ".[dev]"
    cat pyproject.toml constraints.txt > "$VENV/installed"
fi
