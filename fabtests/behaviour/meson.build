# The time goes into the provider and not into the tests, so optimising them would only slow the build.
harness_options = {
  'dependencies': [catch, libfabric, threads, libdl],
  'include_directories': [public_include, include_directories('.')],
}
harness = declare_dependency(
  link_with: static_library(
    'harness',
    'harness/accelerator.cpp',
    'harness/basics.cpp',
    'harness/node.cpp',
    'harness/process.cpp',
    override_options: ['optimization=0'],
    kwargs: harness_options,
  ),
  kwargs: harness_options,
)
behaviour = executable(
  'srd-behaviour',
  'harness/memory.cpp',
  'harness/meter.cpp',
  'accelerators.cpp',
  'addresses.cpp',
  'atomics.cpp',
  'completions.cpp',
  'connections.cpp',
  'costs.cpp',
  'counters.cpp',
  'cuda.cpp',
  'datagrams.cpp',
  'dead_peers.cpp',
  'delivery.cpp',
  'endpoints.cpp',
  'errors.cpp',
  'faults.cpp',
  'floods.cpp',
  'handing_back.cpp',
  'hanging.cpp',
  'hardships.cpp',
  'hosts.cpp',
  'info.cpp',
  'interruptions.cpp',
  'job_keys.cpp',
  'manual_pages.cpp',
  'mapped_heap.cpp',
  'matching.cpp',
  'messages.cpp',
  'named_vectors.cpp',
  'networks.cpp',
  'objects.cpp',
  'orders.cpp',
  'processes.cpp',
  'protected_memory.cpp',
  'regions.cpp',
  'resources.cpp',
  'rma.cpp',
  'scalable.cpp',
  'shared_contexts.cpp',
  'stats.cpp',
  'threads.cpp',
  'triggers.cpp',
  'wait_sets.cpp',
  'waiting.cpp',
  'warm_calls.cpp',
  'workers.cpp',
  dependencies: [harness, cuda_substitute_dep],
  cpp_pch: catch_pch,
  override_options: ['optimization=0'],
)

behaviour_env = {
  'FI_PROVIDER': 'srd',
  'FI_PROVIDER_PATH': provider_dir,
  'FI_SRD_DEVICE': 'udp',
  'FI_SRD_IFACE': 'lo',
  'IPATH_NO_BACKTRACE': '1',
}
behaviour_configurations = {
  'shm': {'FI_SRD_SHM': '1'},
  'shm-two-copies': {'FI_SRD_SHM': '1', 'FI_SRD_SINGLE_COPY': '0'},
  'udp': {'FI_SRD_SHM': '0'},
  'udp-lossy': {'FI_SRD_SHM': '0', 'FI_SRD_FAULTS': 'loss=5%,reorder=5%,dup=2%,seed=1'},
  'shm-accelerator': {'FI_SRD_SHM': '1', 'SRD_TEST_ACCELERATOR': '1'},
  'hooked': {'FI_SRD_SHM': '1', 'FI_HOOK': 'noop'},
  'udp-accelerator': {'FI_SRD_SHM': '0', 'SRD_TEST_ACCELERATOR': '1'},
}
if get_option('b_sanitize') == 'none'
  test('growth-of-triggers', count_growth, args: behaviour, env: behaviour_env, depends: provider, suite: 'costs', timeout: 120)
endif
everyday_tests = '~[growth]~[huge]~[idle]~[long]~[no-gpu]~[hardship]~[flood]~[networks]'
# The memory tests choose each buffer's kind themselves.
accelerator_tests = everyday_tests + '~[memory]'

# Each has a name, its suite, the tests that it selects, and the configurations that it runs in.
foreach run : [
  ['behaviour', 'behaviour', everyday_tests, ['shm', 'shm-two-copies', 'udp', 'udp-lossy']],
  ['behaviour', 'behaviour', accelerator_tests, ['shm-accelerator']],
  ['behaviour', 'extended', accelerator_tests, ['udp-accelerator']],
  ['hints', 'behaviour', '[hooked]', ['hooked']],
  ['no-gpu', 'behaviour', '[no-gpu]', ['shm']],
  ['long', 'behaviour', '[long]', ['shm', 'udp-lossy']],
  ['idle', 'behaviour', '[idle]', ['shm', 'udp']],
  ['threads', 'threads', '[threads]', ['shm', 'udp-lossy']],
  ['hardship', 'stress', '[hardship]', ['shm', 'udp']],
  ['networks', 'behaviour', '[networks]', ['shm']],
  ['flood', 'stress', '[flood]~[slow]', ['shm', 'udp']],
  ['slow-flood', 'extended', '[flood][slow]', ['shm', 'udp']],
  ['huge', 'huge', '[huge]', ['shm', 'udp']],
]
  foreach configuration : run[3]
    test(
      run[0] + '-' + configuration,
      behaviour,
      args: run[2],
      env: behaviour_env + behaviour_configurations[configuration],
      depends: provider,
      suite: run[1],
      timeout: 600,
      priority: -2, # after the tests that run alone, and after the longer ones on EFA
    )
  endforeach
endforeach
