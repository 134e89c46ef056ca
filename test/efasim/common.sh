# shellcheck shell=bash
# For scripts that run other people's programs on efasim, over libfabric's own efa provider.

# shellcheck source=util/lib/client.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../util/lib/client.sh"

# Shared memory would let processes pass the device by.
export FI_PROVIDER=efa FI_EFA_ENABLE_SHM_TRANSFER=0
unset FI_PROVIDER_PATH

# await_listener PID: until that server listens. Nothing else does in our namespace.
await_listener() {
    until [[ $(ss -Hltn) ]]; do
        kill -0 "$1" 2>/dev/null || fail "the server did not start"
        sleep 0.05
    done
}
