# shellcheck shell=bash
# What the other scripts share: each `need_` function installs one thing if it is missing, and says so.

# Under root the servers run as another user, who cannot read root's home.
if [ "$(id -u)" = 0 ]; then
  export TEST_TOOLS=${TEST_TOOLS:-/opt/txferry}
else
  export TEST_TOOLS=${TEST_TOOLS:-$HOME/.cache/txferry}
fi

say() { printf '==> %s\n' "$*" >&2; }
has() { command -v "$1" >/dev/null; }

give_up() {
  printf 'error: %s\n help: %s\n' "$1" "$2" >&2
  exit 1
}

# conda_forge VERB FOLDER PACKAGE...: works on $TEST_TOOLS/FOLDER, and changes nothing else on the machine.
conda_forge() {
  local verb=$1 folder=$TEST_TOOLS/$2 conda
  shift 2
  for conda in micromamba mamba conda; do
    if has "$conda"; then
      (umask 022 && "$conda" "$verb" --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >&2)
      return
    fi
  done
  return 1
}

# from_conda FOLDER PACKAGE...
from_conda() {
  say "installing ${*:2} from conda-forge into $TEST_TOOLS/$1"
  conda_forge create "$@"
}

as_root() {
  if [ "$(id -u)" = 0 ]; then
    DEBIAN_FRONTEND=noninteractive "$@"
  else
    sudo env DEBIAN_FRONTEND=noninteractive "$@"
  fi
}

# from_apt PACKAGE...
from_apt() {
  has apt-get || return 1
  say "installing $* from the system's packages"
  as_root apt-get -qq update >&2 && as_root apt-get -qq install --yes --no-install-recommends "$@" >/dev/null
}

# need_program PROGRAM PACKAGE...: by the names of Debian's packages.
need_program() {
  local program=$1
  shift
  has "$program" || from_apt "$@" || give_up "$program is missing" "install it (in Debian: $*), and run this again"
}

# need_conda FOLDER PROGRAM PACKAGE
need_conda() {
  [ -x "$TEST_TOOLS/$1/bin/$2" ] || from_conda "$1" "$3" ||
    give_up "cannot install $3 from conda-forge" "put micromamba or conda on PATH, and run this again"
}

# newest_from_conda FOLDER SERVER PACKAGE...: installs them, and keeps SERVER at the newest release that matches it.
newest_from_conda() {
  local folder=$1
  shift
  if [ "$(cat "$TEST_TOOLS/$folder/packages" 2>/dev/null)" != "$*" ]; then
    rm -rf "${TEST_TOOLS:?}/$folder"
    from_conda "$folder" "$@" || give_up "cannot install $* from conda-forge" "put micromamba or conda on PATH, and run this again"
    echo "$*" >"$TEST_TOOLS/$folder/packages"
  elif ! conda_forge update "$folder" "$1"; then
    say "cannot look for a newer $1, so the installed one is used"
  fi
}

# The major version of PostgreSQL that the system's packages offer.
debian_major() {
  apt-cache depends postgresql | sed -n 's/.*Depends: postgresql-\([0-9]*\)$/\1/p' | head -n 1
}

# Unpacks the newest server of the system's packages, with four extensions, into $TEST_TOOLS/debian. Only libraries
# that are missing are installed, so a PostgreSQL on this machine is neither used nor upgraded.
unpack_debian_postgres() {
  local folder=$TEST_TOOLS/debian major packages offered file libraries
  has apt-get || give_up "the tests need Debian's or Ubuntu's packages" "run them on such a system"
  as_root apt-get -qq update >&2 || say "cannot look for newer packages, so the known ones are used"
  major=$(debian_major)
  packages=("postgresql-client-$major" "postgresql-$major"{,-cron,-partman,-plpgsql-check,-postgis-3,-postgis-3-scripts})
  offered=$(apt-cache show --no-all-versions "${packages[@]}" | grep -E '^(Package|Version):')
  [ "$(cat "$folder/packages" 2>/dev/null)" != "$offered" ] || return 0

  say "unpacking ${packages[*]} into $folder"
  rm -rf "$folder"
  (umask 022 && mkdir -p "$folder" && cd "$folder" && apt-get -qq -o APT::Sandbox::User=root download "${packages[@]}" >&2)
  mapfile -t libraries < <(for file in "$folder"/*.deb; do dpkg-deb --field "$file" Depends; done |
    tr ',' '\n' | awk '$1 ~ /^(lib|tzdata|zlib)/ { print $1 }' | sort -u)
  as_root apt-get -qq install --yes --no-install-recommends --no-upgrade "${libraries[@]}" >/dev/null
  for file in "$folder"/*.deb; do
    dpkg-deb --extract "$file" "$folder"
    rm "$file"
  done
  # An installation would link each of PostGIS's control files to its name without the version.
  for file in "$folder/usr/share/postgresql/$major/extension"/*-3.control; do
    ln -sf "$(basename "$file")" "${file%-3.control}.control"
  done
  echo "$offered" >"$folder/packages"
}

need_postgres_18() {
  [ -n "${PG18_BIN:-}" ] || newest_from_conda postgresql-18 postgresql=18 postgis pgvector
}

# The two servers that most tests run on, each in its newest minor release. Exports PG_BIN.
need_test_servers() {
  if [ -z "${PG_BIN:-}" ]; then
    unpack_debian_postgres
    PG_BIN=$TEST_TOOLS/debian/usr/lib/postgresql/$(debian_major)/bin
  fi
  export PG_BIN
  need_postgres_18
  say "$("$PG_BIN/postgres" --version), and $("${PG18_BIN:-$TEST_TOOLS/postgresql-18/bin}/postgres" --version)"
}

need_rust() {
  local oldest found
  oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  need_program cc build-essential
  has cargo || PATH=$HOME/.cargo/bin:$PATH
  found=$(cargo --version 2>/dev/null | cut -d ' ' -f 2) || true
  if [ -n "$found" ] && printf '%s\n' "$oldest" "$found" | sort --check=quiet --version-sort; then
    return
  elif has rustup; then
    say "installing Rust $oldest with rustup"
    rustup toolchain install "$oldest" --profile minimal --component clippy,rustfmt >&2
    export RUSTUP_TOOLCHAIN=$oldest
  elif [ -x "$TEST_TOOLS/rust/bin/cargo" ] || from_conda rust "rust>=$oldest"; then
    PATH=$TEST_TOOLS/rust/bin:$PATH
  else
    give_up "txferry needs Rust $oldest or later" "install it with rustup (https://rustup.rs), and run this again"
  fi
}

# Whether txferry will find a server by itself.
has_postgres() {
  local initdb
  for initdb in /usr/lib/postgresql/*/bin/initdb /usr/pgsql-*/bin/initdb /opt/homebrew/opt/postgresql@*/bin/initdb; do
    [ ! -x "$initdb" ] || return 0
  done
  [ -n "${PG_BIN:-}" ] || has initdb
}

need_postgres() {
  local own=$TEST_TOOLS/postgresql-15/bin
  if has_postgres; then
    return
  elif [ -x "$own/initdb" ] || from_conda postgresql-15 postgresql=15; then
    export PG_BIN=$own
  else
    from_apt postgresql || give_up "cannot install PostgreSQL" "install its server, or set PG_BIN to the folder of initdb"
  fi
}
