# Sourced by the scripts beside it, from the root of the checkout.

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
  echo "gpurt needs Python 3.11 or later; if python3 is not that, name one in PYTHON" >&2
  exit 1
fi

drivers_cuda() {
  "$python" -c 'import ctypes as c; c.CDLL("libcuda.so.1").cuDriverGetVersion(c.byref(v := c.c_int())); print(v.value // 1000)' 2>/dev/null
}

# The extra that fits this machine, and the modules that show it is installed.
if compgen -G '/dev/nvidia[0-9]*' >/dev/null || [ -e /usr/lib/wsl/lib/libcuda.so.1 ]; then
  gpu_extra=cuda gpu_modules='cuda.bindings cuda.pathfinder nvidia.cu13'
  if [ "$(drivers_cuda)" = 12 ]; then
    gpu_extra=cuda12 gpu_modules='cuda.bindings cuda.pathfinder nvidia.cuda_nvrtc'
  fi
elif [ -e /dev/kfd ]; then
  gpu_extra=hip gpu_modules='rocm.bindings msgpack'
else
  gpu_extra='' gpu_modules=''
fi

has_modules() {
  "$python" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@" 2>/dev/null
}

# need "MODULE..." EXTRA [PIP_ARGUMENT...]
# Leaves $python able to import the modules: as it is if it can, and otherwise through .venv.
need() {
  local modules extras
  read -ra modules <<<"numpy ml_dtypes rich $gpu_modules $1"
  extras=$(IFS=,; set -- $gpu_extra $2; echo "$*")
  has_modules "${modules[@]}" && return
  if [ ! -x .venv/bin/pip ] && ! "$python" -m venv .venv; then
    echo "could not make .venv; on Debian or Ubuntu, install python3-venv" >&2
    exit 1
  fi
  python=$PWD/.venv/bin/python
  has_modules "${modules[@]}" && return
  echo "Installing gpurt${extras:+[$extras]} into .venv" >&2
  "$python" -m pip install --quiet --disable-pip-version-check --editable ".${extras:+[$extras]}" "${@:3}" >&2
}
