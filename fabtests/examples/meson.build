offload = executable('offload', 'offload.cpp', dependencies: [libfabric, threads])

foreach device, shm : {'shm': '1', 'udp': '0'}
  test(
    'offload-' + device,
    offload,
    env: {'FI_PROVIDER_PATH': provider_dir, 'FI_SRD_IFACE': 'lo', 'FI_SRD_SHM': shm, 'IPATH_NO_BACKTRACE': '1'},
    depends: get_variable('provider', []),
    suite: 'examples',
    timeout: 60,
  )
endforeach
