# Shared by the scripts beside it. Each sets up one platform in a folder of its own, the first time,
# and then runs Python there with the arguments that it was given. Nothing is installed elsewhere.
set -euo pipefail

project=$(cd "$(dirname "$0")/../.." && pwd)
home=$(realpath -m "${PLATFORMS:-$project/build/platforms}/$(basename "$0")")
python=${HOST_PYTHON:-$project/.venv/bin/python}

# once NAME KEY COMMAND...: runs the command, unless it has already succeeded with this key.
once() {
    local stamp=$home/$1.done
    [[ -f $stamp && $(<"$stamp") == "$2" ]] && return
    echo "Setting up $1 in $home" >&2
    mkdir -p "$home"
    "${@:3}" >&2 </dev/null
    echo "$2" >"$stamp"
}

# unpack_debs ARCHITECTURE FOLDER PACKAGE...: unpacks packages and all that they depend on, from
# the host's apt sources. apt gets a state of its own, so this needs no root.
unpack_debs() {
    local state=$home/apt deb
    mkdir -p "$state"/{lists,archives}/partial "$2"
    touch "$state/status"
    local apt=(
        apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o Debug::NoLocking=1
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
        -o "APT::Sandbox::User=$(id -un)"
    )
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends "${@:3}"
    for deb in "$state"/archives/*.deb; do dpkg-deb -x "$deb" "$2"; done
    rm -r "$state"
}

pip() { "$python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

# install_wheels VERSION ARGUMENT...: installs tflrun's dependencies for another platform's Python.
install_wheels() {
    rm -rf "$home/wheels"
    pip --target "$home/wheels" --python-version "$1" --only-binary :all: "${@:2}"
    rm -r "$home/wheels/tflrun"  # the working tree runs instead
}

# Each dependency with its lowest version, such as numpy>=2.0. Wheels are installed again if it changes.
requirements=$(grep -oP '"\K[\w-]+>=[\d.]+' "$project/pyproject.toml")
