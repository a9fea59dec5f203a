# shellcheck shell=bash disable=SC2154
# `scripts/windows test`, which sources this and has set its variables.

stage=$(realpath "$windows_build")/stage
windows_python=$tools/python/prefix/python.exe

# Wine shows this machine's files as drive Z.
on_drive() {
    local path
    path=$(realpath -m "$1")
    echo "Z:${path//\//\\}"
}

# The stand-in, and those of its kernels for gfx1030 and gfx1100 that the tests use.
build_standin() {
    local targets needed='small|mask|reduce|bwd_stats|[a-z_]+_(fp|bf)16_(64|64_general|128|128_general)'
    if ! grep -qs 'standin/small\.gfx1030\.so' "$build/build.ninja" || ! grep -q 'standin/small\.gfx1100\.so' "$build/build.ninja"; then
        build=$build-standin
        need_build_tools gpu check
        configure -Ddebug=false -Dgpu_clang=clang-19 -Dgpu_targets=gfx1030,gfx1100 "${options[@]}"
    fi
    mapfile -t targets < <(ninja -C "$build" -t targets all | grep -oE "^tests/standin/($needed)\.gfx1(030|100)\.so")
    ninja -C "$build" --quiet tests/standin/libhip-standin.so "${targets[@]}"
}

# usage: build_bridge NAME ROCM-RELEASE
build_bridge() {
    local spec=$stage/hip/$1.spec
    sed -En 's/.*(MUST|MAY)\([a-z_.0-9]+, (hip[A-Za-z0-9]+)\).*/@ cdecl \2() bridge_\2/p' driver/hip_abi.h >"$spec"
    [[ $2 != 5.* ]] || sed -i /R0600/d "$spec"
    echo '@ cdecl bridge_launches()' >>"$spec"
    winegcc -m64 -O1 -Wall -Werror -shared -I. -DROCM="\"$2\"" \
        -DSTANDIN_PATH="\"$(realpath "$build/tests/standin/libhip-standin.so")\"" \
        tests/windows/bridge.c "$spec" -o "$stage/hip/$1.dll"
    mv "$stage/hip/$1.dll.so" "$stage/hip/$1.dll"
}

# As a user's programs, which have only what the wheel holds.
build_examples() {
    x86_64-w64-mingw32-gcc-posix -std=c11 -pedantic-errors -I "$1" examples/first.c "$1/attnd.lib" -o "$stage/first-mingw.exe"
    clang-19 --target=x86_64-pc-windows-msvc -std=c11 -pedantic-errors -ffreestanding -nostdlib -fuse-ld=lld \
        -Wl,-entry:start,-subsystem:console -I "$1" tests/windows/msvc.c "$1"/attnd{,-direct}.lib -o "$stage/msvc.exe"
}

# Python needs a pipe for its output.
run_python() {
    wine "$windows_python" "$@" </dev/null 2>&1 | cat
}

# usage: run_pytest LOG PYTHONPATH ARGUMENT...
run_pytest() {
    PYTHONPATH=$2 timeout 1500 wine "$windows_python" -m pytest -q -p no:cacheprovider --durations=5 \
        --basetemp "$(on_drive "$stage/tmp-$1")" "${@:3}" </dev/null 2>&1 | cat >"$stage/$1.log"
}

# The tests of the package that need no fork(), signal, /proc, compiler or transformers.
package_tests=(tests/python/test_{standin,sdpa,attention,eager,flash_attn,comfyui_install}.py
    -k 'not compile and not opcheck and not lasts_as_long_as_a_view')

# With arguments, it runs those tests alone, with the old PyTorch if they start with tests/windows.
run_under_wine() {
    local site="$stage/site pâckages 注意" path old models package direct status=0
    rm -rf "$stage" && mkdir -p "$stage/hip"
    build_standin
    make_wheel "$stage"
    build_bridge amdhip64 5.7
    build_bridge amdhip64_6 6.2
    build_bridge amdhip64_7 7.0

    # Wine's services must start outside any pipeline, which they would keep open.
    wineserver --persistent </dev/null &>/dev/null || true
    trap 'wineserver --kill' EXIT
    wine wineboot </dev/null &>/dev/null

    # Without this, PyTorch's OpenMP aborts under Wine.
    export KMP_AFFINITY=disabled OMP_NUM_THREADS=1 PYTHONUTF8=1 STANDIN_ARCH=gfx1100
    export ATTND_SELF_TEST=short # the stand-in sets it too, but in Linux's environment
    PYTHONPYCACHEPREFIX=$(on_drive "$tools/bytecode")
    ATTND_STANDIN=$(on_drive "$stage/hip/amdhip64.dll")
    ATTND_WINDOWS_BUILD=$(on_drive "$windows_build")
    export PYTHONPYCACHEPREFIX ATTND_STANDIN ATTND_WINDOWS_BUILD
    unset ATTND_SOCKET ATTND_NATIVE_DIR PYTHONPATH
    run_python -m pip install --quiet --no-index --no-deps --no-compile --target "$(on_drive "$site")" \
        "$(on_drive "$stage"/*.whl)"
    build_examples "$site/attnd/native"

    path="$(on_drive "$site");$(on_drive tests/python);$(on_drive tests/windows)"
    old="$path;$(on_drive "$tools/python/old-torch")"
    models="$path;$(on_drive "$tools/transformers")"
    if (($#)); then
        [[ $1 != tests/windows* ]] || path=$old
        [[ $1 != tests/windows/test_share* ]] || path=$models
        run_pytest chosen "$path" "$@" || status=1
    else
        run_pytest package "$path" "${package_tests[@]}" &
        package=$!
        run_pytest direct "$old" tests/windows/test_{zluda,hip}.py &
        direct=$!
        run_pytest daemon "$old" tests/windows/test_{attnctl,daemon}.py || status=1
        run_pytest eager "$old" tests/python/test_eager.py || status=1
        run_pytest share "$models" tests/windows/test_share.py || status=1
        wait $package || status=1
        wait $direct || status=1
    fi
    cat "$stage"/*.log
    return $status
}
