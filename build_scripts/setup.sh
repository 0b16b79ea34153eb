# Sourced by the other scripts: `set_up EXTRAS` installs the checkout into $VENV, which is .venv by
# default, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

set_up() {
    local venv="${VENV:-$PWD/.venv}"
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --editable ".${1:+[$1]}"
    export PATH="$venv/bin:$PATH"
}
