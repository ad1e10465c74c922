# Sourced by the other scripts: makes .venv if needed, installs the tested versions into it and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv}

# On Linux, PyPI's PyTorch is the CUDA build. TORCH_BUILD=cuda keeps it where no GPU shows, as on a login node.
choose_torch() {
    local version
    version=$(sed -n 's/^torch==//p' constraints.txt)
    if [ "$(uname -s)" != Linux ] || ls -d "$VENV"/lib/*/site-packages/torch-"$version"[.+]* &>/dev/null; then
        return 0
    fi
    if [ "${TORCH_BUILD:-}" != cuda ] && ! nvidia-smi -L &>/dev/null; then
        echo "No NVIDIA GPU found, so looking for PyTorch's CPU build (about 200 MB)"
        local cpu=(pip install --quiet --disable-pip-version-check --no-compile --no-deps --retries 0 "torch==$version+cpu")
        "${cpu[@]}" 2>/dev/null && return 0
        # Someone who has chosen their indexes isn't sent to another.
        if ! [[ $(pip config list) =~ (index-url|no-index)= ]]; then
            "${cpu[@]}" --timeout 10 --index-url https://download.pytorch.org/whl/cpu 2>/dev/null && return 0
        fi
        echo "Couldn't get it. To try another index, stop now and set PIP_EXTRA_INDEX_URL"
    fi
    echo "Installing PyTorch's default build, which on PyPI comes with about 3 GB of CUDA libraries"
}

if [ ! -x "$VENV/bin/pip" ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit("The pinned versions need Python 3.11 or newer: set PYTHON" if sys.version_info < (3, 11) else 0)'
    "${PYTHON:-python3}" -m venv "$VENV"
fi
. "$VENV/bin/activate"
if ! cat pyproject.toml constraints.txt | cmp -s - "$VENV/installed"; then
    echo "Installing into $VENV"
    choose_torch
    pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt --editable ".[dev]"
    cat pyproject.toml constraints.txt > "$VENV/installed"
fi
