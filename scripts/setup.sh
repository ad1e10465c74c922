# Sourced by the other scripts: makes .venv if needed, installs the tested versions into it and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv}
[ -x "$VENV/bin/pip" ] || "${PYTHON:-python3}" -m venv "$VENV"
. "$VENV/bin/activate"
if ! cat pyproject.toml constraints.txt | cmp -s - "$VENV/installed"; then
    echo "Installing into $VENV"
    pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt --editable ".[dev]"
    cat pyproject.toml constraints.txt > "$VENV/installed"
fi
