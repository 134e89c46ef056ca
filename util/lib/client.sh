# shellcheck shell=bash
# For scripts that run other people's programs over srd: keeps their traffic on loopback, bounds their
# time, and reads srd's counters, since a client that passes may have used another transport.

# shellcheck source=util/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

export FI_PROVIDER=srd FI_PROVIDER_PATH=${FI_PROVIDER_PATH:-$build/prov}
export FI_SRD_DEVICE=udp FI_SRD_SHM=${FI_SRD_SHM:-1} FI_SRD_STATS=1

efasim=${EFASIM:-$build/util/efasim/efasim}

# What goes in front of each of a client's processes.
host=()

# use_efasim OPTION...: makes each of those an emulated host, and has srd use its EFA device and nothing else.
use_efasim() {
    export FI_SRD_DEVICE=efa FI_SRD_SHM=0
    # shellcheck disable=SC2034 # for the scripts that source this
    host=("$(realpath "$efasim")" "$@" --)
}

# shellcheck disable=SC2086 # it is a list of words
if [[ -v EFASIM_OPTIONS ]]; then use_efasim $EFASIM_OPTIONS; fi

# The marker alone is not trusted: it could be inherited by a script that is outside the namespaces.
isolated() { [[ ${SRD_ISOLATED:-} && $$ == 1 ]]; }

# isolate "$@": starts the script again with its own network, process table and /dev/shm, so that nothing
# gets out and no process outlives it. Where namespaces are refused, carries on with srd held to loopback.
isolate() {
    if isolated; then
        ip link set lo up
        mount -t tmpfs tmpfs /dev/shm
        unset FI_SRD_IFACE
    else
        local user unshare
        for user in '' --map-root-user; do
            unshare=(unshare ${user:+"$user"} --net --pid --mount-proc --kill-child)
            if "${unshare[@]}" ip link set lo up 2>/dev/null; then
                SRD_ISOLATED=1 exec "${unshare[@]}" bash "$0" "$@"
            fi
        done
        export FI_SRD_IFACE=lo
    fi
    TMPDIR=$(mktemp -d)
    export TMPDIR
    trap 'rm -rf "$TMPDIR"' EXIT
    trap 'exit 1' INT TERM
    log=$TMPDIR/log
}

# use_prefix PREFIX PROGRAM...: takes the programs and their libraries from there. An empty prefix is the system.
use_prefix() {
    local program prefix=$1
    for program in "${@:2}"; do
        if [[ $prefix ]]; then
            [[ -x $prefix/bin/$program ]] || fail "there is no $program in $prefix/bin"
        else
            command -v "$program" >/dev/null || skip "$program is not installed"
        fi
    done
    if [[ $prefix ]]; then
        prefix=$(realpath "$prefix")
        export PATH=$prefix/bin:$PATH LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    fi
}

# client SECONDS COMMAND...: runs it, showing its output and keeping a copy for the counters.
client() {
    local status=0
    timeout --foreground --kill-after=5 "$@" 2>&1 </dev/null | tee -a "$log" || status=$?
    ((status != 124)) || fail "${2##*/} did not finish in $1 s"
    ((status == 0)) || fail "${2##*/} exited with status $status"
}

# counter NAME: its sum over all the endpoints that the clients opened.
counter() {
    sed -n "s/.*srd stats:.* $1=\([0-9]\+\).*/\1/p" "$log" | awk '{ n += $1 } END { if (NR) printf "%.0f", n }' |
        grep . || fail "srd printed no counter named $1"
}

# expect_traffic COUNTER...: each of them moved, on the device that the settings ask for.
expect_traffic() {
    local name value device=shm
    if [[ $FI_SRD_SHM == 0 ]]; then
        device=$FI_SRD_DEVICE
        value=$(counter shm_packets_sent)
        ((value == 0)) || fail "shared memory carried $value packets although FI_SRD_SHM=0"
    fi
    for name in "$@" "${device}_packets_sent" "${device}_packets_received"; do
        value=$(counter "$name")
        ((value > 0)) || fail "srd did not carry the traffic: $name is 0"
        printf '%-22s %s\n' "$name" "$value"
    done
}

# Whether the kernel names physical pages to us. Without that EFA has no registration cache, and reads no message by RDMA.
can_cache() {
    local stack entry
    stack=$(awk -F '[- ]' '/\[stack\]/ { print $2 }' /proc/$$/maps)
    # dd seeks, where od would read its way through hundreds of GB.
    entry=$(dd if=/proc/$$/pagemap bs=8 skip=$((0x$stack / $(getconf PAGESIZE) - 1)) count=1 status=none | od -An -t d8)
    ((entry & ((1 << 55) - 1)))
}
