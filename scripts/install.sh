#!/bin/sh
# Makes VENV an environment with densesweep and its pinned libraries, or returns at once if it is one.
# make calls it from the checkout's top. It is a shell script because the machine may have no suitable Python yet.
#
#   install.sh EXTRA [VENV] [PYTHON]     EXTRA is base, gpu or dev. An empty VENV means .venv.
set -eu
extra=$1 named_venv=${2:-} named_python=${3:-}
venv=${named_venv:-.venv}
version=$(cat .python-version)
owner_mark=$venv/.made-by-densesweep
# An editable install names the checkout, so a checkout that has moved is installed again.
expected_stamp=$({ pwd -P; cat pyproject.toml requirements.lock; } | cksum)

exit_with_error() {
  printf '%s\n' "$@" >&2
  exit 1
}

# Prints the interpreter behind a command, if it is the right version. TensorFlow has no free-threaded build.
resolve_interpreter() {
  "$1" -I -c "import os, sys
assert ('%d.%d' % sys.version_info[:2], sys.abiflags, sys.implementation.name) == ('$version', '', 'cpython')
print(os.path.realpath(sys.executable))" 2> /dev/null
}

venv_has_right_python() {
  test -f "$venv/pyvenv.cfg" && current=$(resolve_interpreter "$venv/bin/python") && test "${python:-$current}" = "$current"
}

is_installed() {
  test "$(cat "$venv/.installed-$extra" 2> /dev/null)" = "$expected_stamp" && venv_has_right_python
}

# Sets $uv to the user's own, or else to a copy that is removed when this script ends.
find_uv() {
  uv=$(command -v uv) && return
  uv=$scratch/bin/uv
  test -x "$uv" && return
  pin=$(grep '^uv==' requirements.lock)
  for each in "$python" python3 /usr/bin/python3; do
    # From another directory: here, pyenv's python3 would obey .python-version, and fail where that is not installed.
    (
      cd "$scratch"
      "$each" -m pip install --target . "$pin" || { "$each" -m venv . && bin/python -m pip install "$pin"; }
    ) > /dev/null 2>&1 && test -x "$uv" && return
  done
  return 1
}

# Sets $python. One that is downloaded lies inside the environment, so whatever machine sees the one sees the other.
find_python() {
  for each in "python$version" python3; do
    python=$(resolve_interpreter "$each") && return
  done
  find_uv || return 1
  python=$(resolve_interpreter "$("$uv" python find --system "$version" 2> /dev/null)") && return
  echo "Downloading Python $version into $venv/.python." >&2
  UV_PYTHON_INSTALL_DIR=$(cd "$venv" && pwd -P)/.python
  export UV_PYTHON_INSTALL_DIR
  "$uv" python install -q --no-bin "$version" > /dev/null 2>&1 &&
    python=$(resolve_interpreter "$("$uv" python find --system "$version" 2> /dev/null)")
}

may_delete_venv() {
  test ! -L "${venv%/}" && { test -z "$named_venv" || test -e "$owner_mark"; }
}

create_venv() {
  if may_delete_venv; then
    test ! -e "$venv" || echo "The $venv that was there is of another Python, or unfinished, and is replaced." >&2
    rm -rf -- "$venv"
  elif [ -n "$(ls -A "$venv" 2> /dev/null)" ]; then
    exit_with_error "$venv is not an environment of ${named_python:-Python $version}, and make did not create it." \
      "It was left as it is. Remove it yourself, or name another directory with VENV=."
  fi
  if [ ! -e "$venv" ]; then
    mkdir -p "$venv"
    touch "$owner_mark"
  fi
  if [ -z "$python" ] && ! find_python; then
    exit_with_error "densesweep needs Python $version, which is not on this machine and could not be downloaded." \
      "Install python$version (from your package manager, pyenv or conda), then run make again, or add PYTHON=PATH."
  fi
  # Debian ships pip separately, and uv does not need it.
  "$python" -m venv "$venv" > /dev/null 2>&1 || "$python" -m venv --without-pip "$venv"
}

# uv takes a third of pip's time, but does not read pip's settings. It is told a site's own index, and where it still
# fails (a directory of wheels, a private certificate), pip has its turn.
install_libraries() {
  case $extra in
    base) set -- -q -c requirements.lock -e . ;;
    *) set -- -q -c requirements.lock -e ".[$extra]" ;;
  esac
  index=${PIP_INDEX_URL:-$("$venv/bin/python" -m pip config get global.index-url 2> /dev/null || true)}
  if [ -n "$index" ] && [ -z "${UV_DEFAULT_INDEX:-}${UV_INDEX_URL:-}" ]; then
    export UV_DEFAULT_INDEX="$index"
  fi
  { find_uv && "$uv" pip install --compile-bytecode --python "$venv/bin/python" "$@"; } ||
    "$venv/bin/python" -m pip install --disable-pip-version-check "$@"
}

python=
if [ -n "$named_python" ]; then
  python=$(resolve_interpreter "$named_python") ||
    exit_with_error "densesweep needs Python $version, and PYTHON=$named_python is not that. Without PYTHON=, make finds one."
fi
is_installed && exit

# A second make, as in another terminal, waits here for the first.
exec 9< .python-version
flock 9 2> /dev/null || true
is_installed && exit

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM
echo "Installing into $venv; this happens once." >&2
# The stamps are written last, so an environment of ours without one is what a failed install left.
if ! venv_has_right_python || { [ -e "$owner_mark" ] && [ ! -e "$venv/.installed-base" ]; }; then
  create_venv
fi
install_libraries >&2
echo "$expected_stamp" | tee "$venv/.installed-$extra" > "$venv/.installed-base"
