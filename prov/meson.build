provider_dir = meson.current_build_dir()
provider_include = include_directories('.')
sodium = dependency('libsodium', include_type: 'system')

# Everything below the libfabric objects, which the unit tests also link.
core_sources = files(
  'base/biased_lock.cpp',
  'base/job_key.cpp',
  'base/log.cpp',
  'base/parse.cpp',
  'base/settings.cpp',
  'completion/counter.cpp',
  'completion/waiter.cpp',
  'device/address.cpp',
  'device/greeting.cpp',
  'device/interfaces.cpp',
  'device/name.cpp',
  'device/nic_details.cpp',
  'device/registry.cpp',
  'device/selector.cpp',
  'device/shm/connections.cpp',
  'device/shm/copier.cpp',
  'device/shm/grants.cpp',
  'device/shm/handshake.cpp',
  'device/shm/ipc_windows.cpp',
  'device/shm/link.cpp',
  'device/shm/presence.cpp',
  'device/shm/queue_pair.cpp',
  'device/shm/single_copy.cpp',
  'device/status.cpp',
  'device/trouble.cpp',
  'device/udp/congestion.cpp',
  'device/udp/contact.cpp',
  'device/udp/failover.cpp',
  'device/udp/faulty_network.cpp',
  'device/udp/flows.cpp',
  'device/udp/handshake.cpp',
  'device/udp/icmp.cpp',
  'device/udp/inlet.cpp',
  'device/udp/link.cpp',
  'device/udp/open.cpp',
  'device/udp/outlets.cpp',
  'device/udp/paths.cpp',
  'device/udp/placement.cpp',
  'device/udp/queue_pair.cpp',
  'device/udp/rails.cpp',
  'device/udp/receiving.cpp',
  'device/udp/send_window.cpp',
  'device/udp/sending.cpp',
  'device/udp/socket.cpp',
  'device/udp/socket_set.cpp',
  'diag/stat_server.cpp',
  'memory/buffers.cpp',
  'memory/cuda.cpp',
  'memory/cuda_ipc.cpp',
  'memory/host_lock.cpp',
  'memory/huge_mapping.cpp',
  'memory/lease.cpp',
  'memory/mapped_heap.cpp',
  'memory/mapping_check.cpp',
  'memory/page_map.cpp',
  'memory/pinnable.cpp',
  'memory/regions.cpp',
  'memory/registration_cache.cpp',
  'memory/sealed_memory.cpp',
  'memory/staging.cpp',
  'memory/user_segment.cpp',
  'progress/progress_thread.cpp',
  'progress/triggers.cpp',
  'progress/worker.cpp',
  'progress/worker_group.cpp',
  'rdm/address_log.cpp',
  'rdm/address_table.cpp',
  'rdm/atomics.cpp',
  'rdm/census.cpp',
  'rdm/channel.cpp',
  'rdm/datagrams.cpp',
  'rdm/endpoint.cpp',
  'rdm/inbox.cpp',
  'rdm/peers.cpp',
  'rdm/posted_receives.cpp',
  'rdm/receiver.cpp',
  'rdm/rendezvous.cpp',
  'rdm/reporter.cpp',
  'rdm/sender.cpp',
  'rdm/sender_ending.cpp',
  'rdm/session.cpp',
  'rdm/shared_receives.cpp',
  'rdm/target.cpp',
  'rdm/transfer.cpp',
  'rdm/unexpected_messages.cpp',
)
api_sources = files(
  'api/accelerators.cpp',
  'api/address_format.cpp',
  'api/address_vector.cpp',
  'api/atomic_calls.cpp',
  'api/boundary.cpp',
  'api/completion_queue.cpp',
  'api/connection.cpp',
  'api/counter.cpp',
  'api/deferred_work.cpp',
  'api/domain.cpp',
  'api/endpoint.cpp',
  'api/endpoint_calls.cpp',
  'api/endpoint_options.cpp',
  'api/endpoint_setup.cpp',
  'api/event_queue.cpp',
  'api/fabric.cpp',
  'api/gpu_direct.cpp',
  'api/hints.cpp',
  'api/info.cpp',
  'api/memory_region.cpp',
  'api/message_calls.cpp',
  'api/nccl_protocol.cpp',
  'api/nic.cpp',
  'api/passive_endpoint.cpp',
  'api/poll_set.cpp',
  'api/posting.cpp',
  'api/provider.cpp',
  'api/rma_calls.cpp',
  'api/scalable_endpoint.cpp',
  'api/shared_contexts.cpp',
  'api/stats_calls.cpp',
  'api/wait_set.cpp',
)

# Only rdma-core's headers are needed: its libraries are loaded at run time, if they are there.
verbs = dependency('libibverbs', required: get_option('efa')).partial_dependency(compile_args: true, includes: true)
efa_args = []
efa_found = verbs.found() and cpp.has_header_symbol(
  'infiniband/efadv.h', 'efadv_create_cq', dependencies: verbs, required: get_option('efa'),
)
if efa_found
  core_sources += files(
    'device/efa/device.cpp',
    'device/efa/discovery.cpp',
    'device/efa/link.cpp',
    'device/efa/link_life.cpp',
    'device/efa/loopback_copier.cpp',
    'device/efa/packet_buffers.cpp',
    'device/efa/protection_domain.cpp',
    'device/efa/queue_pair.cpp',
    'device/efa/work_queues.cpp',
    'device/efa/work_queues_setup.cpp',
  )
  if cpp.has_header_symbol('infiniband/efadv.h', 'EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE', dependencies: verbs)
    efa_args += '-DSRD_EFADV_HAS_RDMA_WRITE'
  endif
else
  core_sources += files('device/efa/absent.cpp')
endif

# A wide load of fields that were just stored one by one waits for the whole store queue, and so for a peer's cache.
speed_args = cpp.get_supported_arguments('-fno-tree-slp-vectorize', '-fno-plt', '-mprfchw')
# Where GCC knows a copy to be under 8 KiB it uses `rep movsq`, which can take three times as long as libc's.
speed_args += cpp.get_supported_arguments('-mstringop-strategy=libcall')

# What is inlined depends on what shares a translation unit, so an optimised provider is always built file by file.
by_file = not unity or get_option('optimization') in ['2', '3']

version = meson.project_version().split('.')
provider_options = {
  'include_directories': [provider_include, public_include],
  'dependencies': [libfabric, threads, sodium, verbs, libdl],
  'gnu_symbol_visibility': 'inlineshidden',
  'cpp_pch': by_file ? 'base/pch/standard.hpp' : [],
  'override_options': by_file ? ['unity=off'] : [],
  'cpp_args': ['-DSRD_VERSION_MAJOR=' + version[0], '-DSRD_VERSION_MINOR=' + version[1]] + speed_args + efa_args,
}
core_library = static_library('srd-core', core_sources, pic: true, kwargs: provider_options)
core = declare_dependency(
  link_with: core_library,
  include_directories: [provider_include, public_include],
  dependencies: [libfabric, threads, sodium],
)

# libfabric unloads providers at exit, perhaps while another thread is still inside one: hence nodelete.
provider = shared_module(
  'srd-fi',
  api_sources,
  link_with: core_library,
  link_args: ['-Wl,-z,nodelete', '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'],
  link_depends: 'exports.map',
  install: true,
  install_dir: get_option('libdir') / 'libfabric',
  kwargs: provider_options,
)
install_headers('../include/rdma/fi_ext_srd.h', subdir: 'rdma')
