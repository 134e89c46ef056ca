# shellcheck shell=bash
# Starts MPI jobs that have no way to talk but srd.

# shellcheck source=util/lib/client.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../util/lib/client.sh"

mpi_dir=$root/fabtests/mpi

# What Open MPI needs to start here, whatever carries its traffic. Versions 4 and 5 each ignore the other's names.
open_mpi_surroundings() {
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export OMPI_MCA_mpi_yield_when_idle=1 # there may be fewer cores than ranks

    local interface=lo
    if isolated && [[ $(mpirun --version) != *' 4.'* ]]; then
        # Version 5's daemons refuse loopback, so they get a cable with both ends in our namespace.
        interface=daemons
        ip link add $interface type veth peer name other-end
        ip address add 192.0.2.1/24 dev $interface
        ip link set $interface up
        ip link set other-end up
        export FI_SRD_IFACE=lo
    fi
    export OMPI_MCA_oob_tcp_if_include=$interface PRTE_MCA_prte_if_include=$interface
}

open_mpi_settings() {
    open_mpi_surroundings
    export OMPI_MCA_plm_rsh_agent=$mpi_dir/on-host PRTE_MCA_plm_ssh_agent=$mpi_dir/on-host
    export OMPI_MCA_opal_common_ofi_provider_include=$FI_PROVIDER
    export OMPI_MCA_btl=self,ofi OMPI_MCA_osc=rdma OMPI_MCA_osc_rdma_btls=ofi
}

# mpi_run mtl|btl|mpich SECONDS COMMAND...: four ranks. Where we have namespaces each has a host name of its
# own, because ranks on one host would reach each other's windows without the provider.
mpi_run() {
    local launch=() options=(--oversubscribe --bind-to none)
    case $1 in
        mtl)
            open_mpi_settings
            options+=(--mca pml cm --mca mtl ofi)
            ;;
        btl)
            open_mpi_settings
            options+=(--mca pml ob1 --mca btl_ofi_mode 2)
            ;;
        mpich)
            export MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1
            export HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC=$mpi_dir/on-host
            options=(-localhost 127.0.0.1)
            ;;
        *) usage ;;
    esac
    if ((${#host[@]})); then
        # One launch for all. MPICH's daemons tell the ranks what devices there are, and so must see them too.
        launch=("${host[0]}" --hosts 4 --require-traffic "${host[@]:1}")
    elif isolated; then
        options+=(-host 'host0,host1,host2,host3')
    fi
    client "$2" "${launch[@]}" mpirun -n 4 "${options[@]}" "${@:3}"
}

# mpi_check mtl|btl|mpich: builds our program with the MPI that is first in PATH, and runs it.
mpi_check() {
    # A relocated MPI may remember a compiler that is not here.
    OMPI_CC=cc MPICH_CC=cc client 60 mpicc -O1 -o "$TMPDIR/check" "$mpi_dir/check.c"
    if isolated; then
        mpi_run "$1" 120 "$TMPDIR/check"
        expect_traffic messages_sent messages_received rma_writes rma_reads atomics
    else
        # Windows of one host need another component in Open MPI 4.1; see ./one-host.
        skip_part 'MPI windows' 'separate host names need namespaces, which are refused here'
        mpi_run "$1" 120 "$TMPDIR/check" --no-windows
        expect_traffic messages_sent messages_received
    fi
}

# Reads hpcc's report in the working directory. Success=1 does not cover every part's own verdict.
expect_hpcc_success() {
    if grep -E 'FAILED|\(failed\)' hpccoutf.txt || ! grep -qx Success=1 hpccoutf.txt; then
        cat hpccoutf.txt
        fail "hpcc found wrong results"
    fi
}
