# shellcheck shell=bash
# What all of the project's scripts share.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
build=$(realpath --canonicalize-missing "${SRD_BUILD:-$root/build}")
jobs=${SRD_JOBS:-$(nproc)}

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Ends the test with the status that Meson reads as a skip.
skip() {
    echo "$*"
    exit 77
}

# skip_part NAME REASON: for a test that goes on without one of its parts.
skip_part() { echo "Skipped \"$1\": $2"; }

# Prints the comment that the running script starts with.
usage() {
    sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2
    exit 2
}

# configure DIR [MESON OPTION...]: a new one is a unity build, which is the quickest from nothing.
configure() {
    local dir=$1
    shift
    if [[ ! -f $dir/build.ninja ]]; then
        meson setup -Dunity=on "$@" "$dir" "$root"
    elif (($#)); then
        meson configure "$@" "$dir"
    fi
}

# compile TARGET...: in the build directory.
compile() { ninja -C "$build" -j "$jobs" "$@"; }

# run_tests MESON_OPTION...: two for each core, since those that run side by side spend most of their time waiting.
run_tests() { meson test -C "$build" --no-rebuild --print-errorlogs --num-processes $((2 * jobs)) "$@"; }

# summary PASSED FAILED [SKIPPED]: the last line of a run. Succeeds if something passed and nothing failed.
summary() {
    local line="$1 passed, $2 failed"
    ((${3:-0} == 0)) || line+=", $3 skipped"
    echo "$line"
    (($1 > 0 && $2 == 0))
}

# tally LOG...: the reason for each skip in Meson's JSON logs, and the summary. A test's skipped cases and parts count
# one by one. A test that skips without naming any gives its reason as the last thing that it prints.
tally() {
    local lines counts
    lines=$(jq --raw-output --slurp '
        def skips: ([.stdout, .stderr | strings | scan("[^\n]+")]) as $lines | [$lines[] | select(test("^Skipped \""))] as $parts
            | if $parts == [] and .result == "SKIP" then {line: "Skipped \"\(.name)\": \($lines | last)"}
              else {line: $parts[], in: (.name | sub("^.* / "; ""))} end;
        map(skips) as $skips
        | ($skips | group_by(.line)[] | .[0].line + (map(.in // empty) | unique | if . == [] then "" else " (\(join(", ")))" end)),
          ([map(select(.result == "OK")), map(select(.result | IN("OK", "SKIP") | not)), $skips] | map(length) | @tsv)
    ' "$@") || return
    sed '$d' <<<"$lines"
    read -ra counts <<<"${lines##*$'\n'}"
    summary "${counts[@]}"
}
