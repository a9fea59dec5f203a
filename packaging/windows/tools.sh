# shellcheck shell=bash disable=SC2154
# What scripts/windows installs, which sources this after common.sh. Each part is made once, in a folder that
# outlives the checkout.
#
#   ATTND_WINDOWS_TOOLS   that folder; default: attnd/windows in the user's cache

tools=$(realpath -m "${ATTND_WINDOWS_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/attnd/windows}")

# usage: once PART COMMAND...
# Runs the command in an empty $tools/PART, unless it has succeeded there before.
once() {
    local folder=$tools/$1
    [[ ! -e $folder.done ]] || return 0
    say "making $folder"
    rm -rf "$folder" && mkdir -p "$folder"
    (cd "$folder" && "${@:2}") </dev/null >"$folder.log" 2>&1 &
    wait $! || die "could not make $folder:"$'\n'"$(tail -n 30 "$folder.log")"
    touch "$folder.done"
}

# Through a copy of the system's lists, which seldom name sources, and which stay as they are.
fetch_sources() {
    local list apt=(apt-get -qq -o Acquire::Retries=3 -o Dir::Etc::SourceList=/dev/null
        -o "Dir::Etc::SourceParts=$PWD/apt/parts" -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt")
    mkdir -p apt/parts apt/lists/partial
    for list in /etc/apt/sources.list /etc/apt/sources.list.d/*.{list,sources}; do
        [[ ! -f $list ]] || sed -E '/^deb-src /d; s/^deb /deb-src /; s/^Types:.*/Types: deb-src/' "$list" >"apt/parts/${list##*/}"
    done
    "${apt[@]}" update || say "not every list of sources could be read"
    "${apt[@]}" source "$@"
}

# usage: build_libraries SOURCE-PACKAGE...
build_libraries() {
    local package
    fetch_sources "$@"
    mkdir licenses
    cp /usr/share/doc/mingw-w64-common/copyright licenses/mingw-w64 || say "MinGW's license is not installed"
    for package; do
        cmake -S "$package"-*/ -B "build/$package" -G Ninja -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_BUILD_TYPE=Release \
            -DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc-posix -DCMAKE_CXX_COMPILER_WORKS=yes \
            -DCMAKE_FIND_ROOT_PATH=/usr/x86_64-w64-mingw32 -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY}=ONLY \
            -DCMAKE_INSTALL_PREFIX="$PWD" -DBUILD_{SHARED_LIBS,TESTING}=no -DLIBUV_BUILD_TESTS=no \
            -DMSGPACK_{BUILD_TESTS,BUILD_EXAMPLES,ENABLE_SHARED}=no \
            -DJANSSON_{BUILD_DOCS,EXAMPLES}=no -DJANSSON_WITHOUT_TESTS=yes
        cmake --build "build/$package" --target install
        cp "$package"-*/debian/copyright "licenses/$package"
    done
    rm -rf apt build lib/*.dll.a # without its import library, each is linked statically
    sed -i 's/-lcheck_pic/-lcheck/' lib/pkgconfig/*.pc
}

need_cross_tools() {
    need_packages ccache gcc pkg-config meson ninja-build cmake dpkg-dev clang-19 lld-19 gcc-mingw-w64-x86-64-posix \
        libz-mingw-w64-dev
    [[ $(meson --version) != 0.* ]] || need_python_packages meson
    once libraries build_libraries libuv1 msgpack-c jansson
    cp /usr/share/doc/libz-mingw-w64-dev/copyright "$tools/libraries/licenses/zlib" || say "zlib's license is not installed"
}

need_check() {
    once check build_libraries check
}

# usage: pip_for_windows ARGUMENT...
pip_for_windows() {
    "$venv/bin/pip" install --quiet --platform win_amd64 --python-version 3.10 --only-binary :all: --no-compile "$@"
}

# 3.10 is the oldest that attnd supports, and what ZLUDA's installers bring.
make_python() {
    CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix "$PWD/prefix" --platform win-64 \
        --channel conda-forge python=3.10
    rm -rf prefix/lib # Windows would take it for Lib

    # pip evaluates a dependency's conditions for this machine, so they are listed by hand.
    pip_for_windows --target prefix/Lib/site-packages --no-deps torch
    pip_for_windows --target prefix/Lib/site-packages numpy filelock fsspec jinja2 networkx sympy typing-extensions \
        pip pytest colorama exceptiongroup tomli

    # What ZLUDA's installers pin.
    pip_for_windows --target old-torch --no-deps torch==2.2.1 'numpy<2'
}

# It is apart, so that the tests of old PyTorch and those without transformers do not find it.
make_transformers() {
    pip_for_windows --target . transformers colorama exceptiongroup
    rm -rf numpy*

    # Extensions in Rust take random numbers from a DLL that Wine 8 lacks.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >random.def
    x86_64-w64-mingw32-gcc-posix -shared -o tokenizers/bcryptprimitives.dll random.def
    cp tokenizers/bcryptprimitives.dll safetensors
}

make_wine_prefix() {
    local dll
    wineboot --init
    wine winecfg -v win10
    # A crash must end the program, not wait for a debugger.
    wine reg add 'HKLM\Software\Microsoft\Windows NT\CurrentVersion\AeDebug' /v Debugger /d '' /f
    # Wine's own C and C++ runtimes lack what NumPy and PyTorch call.
    for dll in ucrtbase msvcp140 vcruntime140 vcruntime140_1; do
        wine reg add 'HKCU\Software\Wine\AppDefaults\python.exe\DllOverrides' /v "$dll" /d native,builtin /f
    done
    wineserver --wait
}

need_test_tools() {
    local download
    need_packages wine wine64 wine64-tools libwine-dev
    command -v micromamba >/dev/null || die "the tests need micromamba, to install Python for Windows"
    need_python_packages pip
    export WINEPREFIX=$tools/wine WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml= LC_ALL=C.UTF-8
    once python make_python &
    download=$!
    need_cross_tools
    need_check
    once wine make_wine_prefix
    once transformers make_transformers
    wait $download
}
