# shellcheck shell=bash
# For the tests of srd-info and srd-stat.

# shellcheck source=util/lib/client.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../util/lib/client.sh"

# The programs must find the provider by themselves.
unset FI_PROVIDER FI_PROVIDER_PATH FI_SRD_STATS FI_SRD_SHM
PATH=$build/util/srd-info:$build/util/srd-stat:$build/test/tools:$PATH:/usr/sbin:/sbin
started=()

# begin "$@"
begin() {
    isolate "$@"
    trap 'stop_all; rm -rf "$TMPDIR"' EXIT
    out=$TMPDIR/out err=$TMPDIR/err
}

stop_all() {
    ((${#started[@]} == 0)) || { kill -KILL "${started[@]}" && wait "${started[@]}"; } 2>/dev/null || true
    started=()
}

# run STATUS COMMAND...: keeps what it prints, which must be plain text, in $out and $err.
run() {
    local status=0
    timeout 100 "${@:2}" >"$out" 2>"$err" || status=$?
    ((status == $1)) || fail "${*:2} gave status $status and: $(cat "$out" "$err")"
    ! LC_ALL=C grep -a '[^[:print:]]' "$out" "$err" || fail "${*:2} printed more than plain text"
}

# refused STATUS TEXT COMMAND...: it complains in one line, which has the text.
refused() {
    run "$1" "${@:3}"
    [[ $(wc -l <"$err") == 1 && $(<"$err") == *"$2"* ]] || fail "${*:3} said: $(<"$err")"
}

shows() { grep -qE -- "$1" "$out" || fail "there is no '$1' in: $(<"$out")"; }
is_true() { jq --exit-status "$1" "$out" >/dev/null; }
holds() { is_true "$1" || fail "'$1' is not true of: $(<"$out")"; }

eventually() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || fail "it never came true that: $*; the last output was: $(cat "$out" "$err")"
        sleep 0.02
    done
}

# answers_basics PROGRAM
answers_basics() {
    run 0 "$1" --help
    shows '^Examples:'
    shows '^Exit codes:'
    run 0 "$1" --version
    shows "^$1 [0-9]"
    refused 2 no-such-flag "$1" --no-such-flag
    refused 2 '\x1b[2J' "$1" $'--\e[2J\n'
}
