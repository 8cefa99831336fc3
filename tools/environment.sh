# Sourced by the scripts in tools/ and .ci/, to give each a virtual environment of its own.
#
#   OPRT_CUDA  the CUDA generation, 12 or 13 (default: the driver's, or 13 with no GPU)
#   PYTHON     the interpreter that environments are made from (default: python3)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
base_python=${PYTHON:-python3}

fail() {
    echo "$0: $*" >&2
    exit 1
}

"$base_python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "needs Python 3.11 or later. Set PYTHON to such an interpreter."

# The newest CUDA generation that the driver runs, or nothing if there is no GPU.
driver_generation=$("$base_python" - <<'PYTHON'
import contextlib
import ctypes

with contextlib.suppress(OSError):
    driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if driver.cuInit(0) == driver.cuDriverGetVersion(ctypes.byref(version)) == 0:
        print(min(version.value // 1000, 13))
PYTHON
)

generation=${OPRT_CUDA:-${driver_generation:-13}}
[[ $generation == 1[23] ]] || fail "needs CUDA 12 or 13, got '$generation'. OPRT_CUDA sets it."

has_gpu() {
    [[ -n $driver_generation ]]
}

# The extra that a user of this machine would install: none without a GPU.
user_extra=$(if has_gpu; then echo "cu$generation"; fi)

# use_environment NAME EXTRA [GROUP...]
# Activates .venv-NAME, holding this checkout with the extra (if not "") and the dependency groups.
use_environment() {
    local folder=$root/.venv-$1 project=.${2:+[$2]} groups=() group recipe
    for group in "${@:3}"; do groups+=(--group "$group"); done
    # The folder counts too, as an environment stops working when it is moved.
    recipe="$folder $* $("$base_python" --version) $(cksum <"$root/pyproject.toml")"
    if [[ ! -x $folder/bin/python || $(cat "$folder/recipe" 2>/dev/null) != "$recipe" ]]; then
        echo "Setting up $folder" >&2
        "$base_python" -m venv --clear "$folder"
        "$folder/bin/python" -m pip install --quiet "pip>=25.1" # The first with --group.
        (cd "$root" && "$folder/bin/python" -m pip install --quiet --no-compile \
            --editable "$project" ${groups[@]+"${groups[@]}"})
        echo "$recipe" >"$folder/recipe"
    fi
    source "$folder/bin/activate"
    # Bytecode is made at first use, and kept in the environment. Without it, each process that a
    # test starts would compile torch and SciPy again.
    export PYTHONPYCACHEPREFIX=$folder/bytecode
    unset PYTHONDONTWRITEBYTECODE
}

# Has a CUDA extra even with no GPU: tests still compile kernels and load NVIDIA's libraries.
use_test_environment() {
    local groups=(test)
    if has_gpu; then groups+=("gpu-cu$generation"); fi
    # CUDA 12 goes without torch, which shows that oprt does not lean on it.
    if [[ $generation == 13 ]]; then
        if has_gpu; then groups+=(torch-cu13); else groups+=(torch-no-gpu); fi
        groups+=(torch-models)
    fi
    use_environment "test-cu$generation" "cu$generation" "${groups[@]}"
}

use_bench_environment() {
    if has_gpu; then
        use_environment bench "$user_extra" bench "gpu-cu$generation" "torch-cu$generation"
    else
        use_environment bench "" bench torch-no-gpu
    fi
}
