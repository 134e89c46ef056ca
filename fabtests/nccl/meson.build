nccl_driver = executable('nccl-driver', 'driver.cpp', dependencies: [cuda_substitute_dep, libdl])
nccl_replay = executable(
  'nccl-replay',
  'rank.cpp',
  'replay.cpp',
  dependencies: [cuda_substitute_dep, libfabric, threads],
)

nccl_needs = [provider, cuda_substitute, nccl_driver, nccl_replay]
if not is_disabler(efasim)
  nccl_needs += efasim
endif
nccl_test = client_test + {
  'depends': nccl_needs,
  'env': {'FI_PROVIDER_PATH': provider_dir, 'SRD_BUILD': meson.project_build_root()},
}

foreach device : ['shm', 'udp', 'efa']
  test(f'NCCL replay over @device@', find_program('./replay'), args: device, kwargs: nccl_test)
endforeach

foreach device : ['udp', 'efa']
  foreach what : ['tests', 'sendrecv', 'rdma']
    test(
      f'aws-ofi-nccl @what@ over @device@',
      with_prefix,
      args: ['SRD_NCCL_PLUGIN', files('run'), what, device],
      kwargs: nccl_test + {'suite': 'extended', 'timeout': 400},
    )
  endforeach
endforeach
