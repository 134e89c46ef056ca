# The time goes into the provider and not into the tests, so optimising them would only slow the build.
behaviour = executable(
  'srd-behaviour',
  'harness/basics.cpp',
  'harness/node.cpp',
  'harness/process.cpp',
  'addresses.cpp',
  'atomics.cpp',
  'completions.cpp',
  'counters.cpp',
  'endpoints.cpp',
  'errors.cpp',
  'info.cpp',
  'matching.cpp',
  'messages.cpp',
  'objects.cpp',
  'processes.cpp',
  'rma.cpp',
  'threads.cpp',
  'triggers.cpp',
  'waiting.cpp',
  dependencies: [catch, libfabric, threads],
  include_directories: public_include,
  override_options: ['optimization=0'],
)

behaviour_env = {
  'FI_PROVIDER': 'srd',
  'FI_PROVIDER_PATH': provider_dir,
  'FI_SRD_IFACE': 'lo',
  'IPATH_NO_BACKTRACE': '1',
}
behaviour_configurations = {
  'shm': {'FI_SRD_SHM': '1'},
  'shm-two-copies': {'FI_SRD_SHM': '1', 'FI_SRD_SINGLE_COPY': '0'},
  'udp': {'FI_SRD_SHM': '0'},
  'udp-lossy': {'FI_SRD_SHM': '0', 'FI_SRD_FAULTS': 'loss=5%,reorder=5%,dup=2%,seed=1'},
}

# Each suite: the tests that it selects, and the configurations that it runs in.
behaviour_suites = {
  'behaviour': ['~[huge]', behaviour_configurations.keys()],
  'threads': ['[threads]', ['shm', 'udp-lossy']],
  'huge': ['[huge]', ['shm', 'udp']],
}
foreach suite, plan : behaviour_suites
  foreach configuration : plan[1]
    test(
      suite + '-' + configuration,
      behaviour,
      args: plan[0],
      env: behaviour_env + behaviour_configurations[configuration],
      depends: get_variable('provider', []),
      suite: suite,
      timeout: 600,
    )
  endforeach
endforeach
