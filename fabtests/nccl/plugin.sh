# shellcheck shell=bash
# The host that the real plugin expects, and our driver for it.

# shellcheck source=fabtests/nccl/nccl.sh
source "$(dirname "${BASH_SOURCE[0]}")/nccl.sh"

# use_plugin PREFIX, after isolate
use_plugin() {
    plugin=$(realpath --canonicalize-missing "$1/lib/libnccl-net.so")
    [[ -f $plugin ]] || fail "there is no lib/libnccl-net.so in $1"
    isolated || skip "the plugin needs an interface besides loopback, and namespaces are refused here"
    use_prefix "${SRD_LIBFABRIC:-}"
    unset NCCL_PROTO

    # A cable with both ends in our namespace. The plugin takes its address as the host's number.
    ip link add nic type veth peer name other-end
    ip address add 192.0.2.1/24 dev nic
    ip link set nic up
    ip link set other-end up
}

# put_beside_gpu VENDOR:PART ADDRESS...: shows the plugin these NICs and one GPU, whose rails they then are.
put_beside_gpu() {
    local address gpu=0000:ff:00.0 sets='cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"'
    mount -t tmpfs tmpfs /sys/bus/pci/devices
    mkdir /sys/bus/pci/devices/$gpu
    echo "32.0 GT/s PCIe" >/sys/bus/pci/devices/$gpu/max_link_speed
    echo 16 >/sys/bus/pci/devices/$gpu/max_link_width
    export HWLOC_XMLFILE=$TMPDIR/topology.xml
    cat >"$HWLOC_XMLFILE" <<XML
<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" $sets allowed_cpuset="0x1" allowed_nodeset="0x1">
    <object type="NUMANode" os_index="0" $sets/>
    <object type="PU" os_index="0" $sets/>
    <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-ff]">
$(for address in "${@:2}"; do
        echo "      <object type=\"PCIDev\" pci_busid=\"$address\" pci_type=\"0200 [$1] [0000:0000] 00\"/>"
    done)
      <object type="PCIDev" pci_busid="$gpu" pci_type="0302 [10de:2330] [0000:0000] 00"/>
    </object>
  </object>
</topology>
XML
}

# The PCI addresses of the emulated host's devices.
efa_addresses() { "${host[@]}" sh -c 'readlink /sys/class/infiniband/*/device' | sed 's|.*/||'; }

# run_driver MEMORY...
run_driver() {
    local driver=("${host[@]}" "$build/fabtests/nccl/nccl-driver" "$plugin" "$(mktemp -d)")
    client 300 "${driver[@]}" 0 "$@" &
    client 300 "${driver[@]}" 1 "$@"
    wait $!
}

# cost MEMORY NAME: its sum over all of the driver's transfers in that memory.
cost() {
    sed -n "s/^costs: memory=$1.* $2=\([0-9]\+\).*/\1/p" "$log" | awk '{ n += $1 } END { if (NR) printf "%.0f", n }' |
        grep . || fail "the driver printed no cost named $2"
}
