# shellcheck shell=bash
# For scripts that test the launcher itself. Its files go to a TMPDIR that holds nothing else.

# shellcheck source=test/efasim/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

probe=${efasim%/util/efasim/efasim}/test/efasim/efasim-probe
export tests=${probe%-probe}-test
PATH=${efasim%/*}:$PATH:/usr/sbin

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export TMPDIR=$scratch/tmp
mkdir -m 1777 "$TMPDIR"

# expect STATUS TEXT ARGUMENT...: and keeps all that was printed in $output.
expect() {
    local status=0
    output=$("$efasim" "${@:3}" 2>&1) || status=$?
    [[ $status == "$1" && $output == *"$2"* ]] || fail "efasim ${*:3} gave status $status and: $output"
    ((status < 125 || status > 127)) || [[ $output != *[[:cntrl:]]* ]] || fail "not one plain line: $output"
}

eventually() {
    local try
    for ((try = 0; try < 2000; ++try)); do
        "$@" && return
        sleep 0.01
    done
    fail "it never came true that: $*"
}

# has PART PROGRAM: skips that part of the test if the program is missing.
has() { command -v "$2" >/dev/null || ! skip_part "$1" "$2 is not installed"; }

# can_change_user PART: if so, "${as_nobody[@]}" does, and $scratch has a copy of efasim that anyone may run.
can_change_user() {
    as_nobody=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    if ((EUID != 0)) || ! "${as_nobody[@]}" true 2>/dev/null; then
        skip_part "$1" 'only root can become another user'
        return 1
    fi
    cp "$efasim" "${efasim%/*}/libefasim.so" "$probe" "$scratch"
    chmod a+rx "$scratch" "$scratch"/*efasim*
}
