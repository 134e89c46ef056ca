# shellcheck shell=bash
# What the replay and the runs of the real plugin share.

# shellcheck source=util/lib/client.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../util/lib/client.sh"

export LD_LIBRARY_PATH=$build/fabtests/cuda${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

# use_device shm|udp|efa [OPTION...]: the options are efasim's.
use_device() {
    device=$1
    case $device in
        shm) FI_SRD_SHM=1 ;;
        udp) FI_SRD_SHM=0 ;;
        efa)
            [[ -x $efasim ]] || skip "efasim is not built; it needs libibverbs-dev"
            use_efasim "${@:2}"
            ;;
        *) usage ;;
    esac
}

# expect_protocol sendrecv|rdma
expect_protocol() {
    local errors counters=(messages_sent messages_received)
    [[ $1 == sendrecv ]] || counters+=(rma_writes)
    expect_traffic "${counters[@]}"
    errors=$(counter errors)
    ((errors == 0)) || fail "$errors operations ended with an error"
}
