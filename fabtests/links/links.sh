# shellcheck shell=bash
# Two hosts, host0 and host1, that share two networks. It needs the script to be isolated.

PATH=$PATH:/usr/sbin:/sbin

# make_hosts: wire0 has 192.0.2.0/25, and wire1 the other half.
make_hosts() {
    local host wire
    mount -t tmpfs tmpfs /run
    for host in 0 1; do
        ip netns add "host$host"
        ip -n "host$host" link set lo up
    done
    for wire in 0 1; do
        ip -n host0 link add "wire$wire" type veth peer name "wire$wire" netns host1
        for host in 0 1; do
            ip -n "host$host" address add "192.0.2.$((128 * wire + host + 1))/25" dev "wire$wire"
            ip -n "host$host" link set "wire$wire" up
        done
    done
}

# shape WIRE RATE: in both directions. The rate is as tc writes it, or 'off' for a wire that is down, or 'any'.
shape() {
    local host
    for host in host0 host1; do
        tc -n $host qdisc del dev "wire$1" root 2>/dev/null || true
        if [[ $2 == off ]]; then ip -n $host link set "wire$1" down; else ip -n $host link set "wire$1" up; fi
        [[ $2 == off || $2 == any ]] || tc -n $host qdisc add dev "wire$1" root tbf rate "$2" burst 128kb latency 20ms
    done
}

# bytes_on WIRE: that host0 has sent.
bytes_on() { ip -n host0 -json -statistics link show "wire$1" | jq '.[0].stats64.tx.bytes'; }
