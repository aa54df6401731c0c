#!/usr/bin/env bash
# installed_tree.sh CMAKE BUILD_FOLDER CHECK: installs in a scratch folder, and runs one of the functions below there.
set -euo pipefail

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
prefix=$root/usr/local
DESTDIR=$root "$1" --install "$2" --prefix /usr/local >/dev/null
PATH=$prefix/bin:$PATH
cd "$root"

expect() {
  [[ $2 == "$3" ]] && return
  printf '%s: expected "%s", but got "%s"\n' "$1" "$3" "$2" >&2
  exit 1
}

runs_examples() {
  cp -r "$prefix/share/doc/tlcoord/examples/." .
  tlcoord run quickstart.yaml --workers 2 --set train.steps=5
  expect "steps" "$(wc -l <runs/quickstart/metrics.jsonl)" 5
  expect "ranks" "$(tlcoord run command.yaml | grep -c 'of 4 meets')" 4
}

# It exits with 0 after warnings, such as of a misspelt setting.
has_valid_units() {
  mkdir -p usr/lib/systemd/system etc/systemd/system
  cp /lib/systemd/system/*.target usr/lib/systemd/system
  install -D /bin/sh usr/bin/sh # for ExecReload
  expect "systemd-analyze" "$(systemd-analyze verify --root="$root" tlcoord.service tlworker.service 2>&1 || echo "it failed")" ""
}

completes_in_bash() {
  # shellcheck source=/dev/null
  source "$prefix/share/bash-completion/completions/tlcoord"
  COMP_WORDS=(tlcoord serve --state) COMP_CWORD=2
  "$(complete -p tlcoord | sed -E 's/.* -F ([^ ]+) .*/\1/')"
  expect "completions" "${COMPREPLY[*]}" --state-dir
}

# compadd works only at a terminal, so a function takes its place.
completes_in_zsh() {
  expect "completions" "$(zsh -f -s "$prefix/share/zsh/site-functions" <<'END'
fpath=($1 $fpath)
autoload -U compinit && compinit -u -D
compadd() { print -r -- ${@[2,-1]} }
words=(tlcoord serve --state) CURRENT=3
$_comps[tlcoord]
END
  )" --state-dir
}

"$3"
