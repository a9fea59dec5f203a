# shellcheck shell=bash
# What the scripts share: installing what is missing, and building. Source it from the repository's root.
#
#   ATTND_BUILD   the build directory; default: build
#   ATTND_VENV    the virtual environment for Python packages; default: .venv

build=${ATTND_BUILD:-build}
venv=$(realpath -m "${ATTND_VENV:-.venv}")
export PATH=$venv/bin:$PATH
# Packages are installed without bytecode. Unless Python may save it, every process compiles PyTorch again.
unset PYTHONDONTWRITEBYTECODE
# The Windows tests set LC_ALL for Wine. ccache hashes the locale, and would compile every GPU kernel again.
export CCACHE_SLOPPINESS=locale

say() {
    echo "${0##*/}: $*" >&2
}

die() {
    say "$@"
    exit 1
}

# Asks only if there is someone to ask.
confirm() {
    local answer
    say "$*"
    [[ -t 0 ]] || return 0
    read -rp "Go ahead? [Y/n] " answer || answer=n
    [[ $answer != [nN]* ]] || die "stopped; install them yourself and run this again"
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "there is no sudo; run this as root: $*"
    fi
}

# Runs a command under a lock on a folder, so that scripts which run side by side install one at a time.
exclusively() {
    (
        flock 9
        "${@:2}" 9<&-
    ) 9<"$1"
}

is_installed() {
    local name
    for name in ${1//|/ }; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] && return 0
    done
    return 1
}

first_available() {
    local name
    for name in ${1//|/ }; do
        [[ $(LC_ALL=C apt-cache policy "$name") == *"Candidate: "[0-9]* ]] && echo "$name" && return 0
    done
    return 1
}

# Each argument is a package, or several names for it with | between them. One that this release of the system
# does not have is left out, and whatever needs it will say so.
need_packages() {
    if command -v apt-get >/dev/null; then
        exclusively scripts install_packages "$@"
    else
        say "this is not Debian or Ubuntu, so make sure that you have the likes of: $*"
    fi
}

install_packages() {
    local package name missing=() chosen=()
    for package; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    confirm "installing with apt-get: ${missing[*]%%|*}"
    as_root apt-get update -qq
    for package in "${missing[@]}"; do
        if name=$(first_available "$package"); then
            chosen+=("$name")
        else
            say "this system has no package ${package%%|*}"
        fi
    done
    ((${#chosen[@]})) || return 0
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${chosen[@]}"
}

need_python_packages() {
    start_python_packages "$@"
    wait $!
}

# Installs in the background; the caller waits for $!. With nothing missing, that waits for another script's pip.
start_python_packages() {
    local package missing=()
    for package; do
        compgen -G "$venv/lib/python3*/site-packages/${package//-/_}-*.dist-info" >/dev/null || missing+=("$package")
    done
    if ((${#missing[@]})); then
        need_packages python3-venv
        confirm "installing with pip into $venv: ${missing[*]}"
    fi
    mkdir -p "$venv"
    exclusively "$venv" install_python_packages "${missing[@]}" &
}

# Python compiles each module when it is first imported, and most of PyTorch's never are.
install_python_packages() {
    (($#)) || return 0
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --no-compile "$@"
}

# usage: need_build_tools gpu|cpu [PACKAGE...]
need_build_tools() {
    [[ $1 == cpu ]] || set -- "$@" 'clang-19|clang-22' 'lld-19|lld-22'
    need_packages gcc libc6-dev pkg-config meson ninja-build libuv1-dev 'libmsgpack-c-dev|libmsgpack-dev' \
        libjansson-dev libinih-dev libsodium-dev libsqlite3-dev libxxhash-dev zlib1g-dev "${@:2}"
    [[ $(meson --version) != 0.* ]] || need_python_packages meson
    hash -r
}

# Whether there is a clang that can build the GPU kernels.
has_gpu_clang() {
    local version
    for version in {19..30}; do
        command -v "clang-$version" >/dev/null && return 0
    done
    version=$(clang -dumpversion 2>/dev/null) && ((${version%%.*} >= 19))
}

# The arguments are Meson's options. A directory that is already set up keeps the ones that are not given.
configure() {
    if [[ ! -f $build/build.ninja ]]; then
        if [[ " $* " != *" -Dgpu_targets= "* ]] && ! has_gpu_clang; then
            say "there is no clang 19 or later, so this build is for the CPU alone"
            set -- "$@" -Dgpu_targets=
        fi
        meson setup "$build" "$@"
    elif (($#)); then
        meson configure "$build" "$@"
    fi
}
