libefa = dependency('libefa', required: false, include_type: 'system')
if is_disabler(efasim) or not libefa.found()
  test('efasim', skip, args: 'built without libibverbs-dev', suite: 'efasim')
  subdir_done()
endif

efasim_test = executable(
  'efasim-test',
  'abilities_test.cpp',
  'driver_test.cpp',
  'faults_test.cpp',
  'harness.cpp',
  'misuse_test.cpp',
  'talk_test.cpp',
  'transfers_test.cpp',
  get_option('b_sanitize') == 'none' ? 'heap_test.cpp' : [], # a sanitizer has its own malloc
  include_directories: include_directories('../../util/efasim'),
  dependencies: [catch, efasim_verbs, libefa, efasim_headers, threads],
  override_options: ['optimization=0'],
)

# They all spin, so they run one at a time.
in_efasim_suite = {
  'suite': 'efasim',
  'is_parallel': false,
  'timeout': 200,
  'env': {'EFASIM': efasim.full_path()},
  'depends': efasim,
}

# Each has the tags of its cases, then the launcher's options.
foreach name, run : {
  'device': ['~[.]', []],
  'rough network': ['[transfers]', ['--reorder', '30%', '--loss', '5%']],
  'timeouts': ['[timeout]', ['--timeout-ms', '300']],
  'forced status': ['[forced]', ['--force-status', '42@2']],
  'forced RDMA status': ['[forced-rdma]', ['--force-status', '14@1:rdma']],
  'faults': ['[faults]', ['--fault', '7,at=2,op=read', '--fault', '11,rate=25%,op=send', '--fault', '14,op=write']],
  'link down': ['[link-down]', ['--fault', 'link-down,at=2,for=100ms', '--fault', 'link-down,at=3', '--timeout-ms', '600']],
  'link flap': ['[link-flap]', ['--fault', 'link-down,at=2,for=100ms', '--devices', '2', '--reorder', '0']],
  'slow device': ['[slow-device]', ['--command-time', '2ms', '--max-tx-batch', '3']],
  'removal': ['[removal]', ['--fault', 'removal,at=2', '--devices', '2']],
  'misuse': ['[misuse]', []],
  'healthy': ['[healthy]', ['--strict']],
  'no RDMA': ['[no-rdma]', ['--generation', 'none']],
  'read only': ['[read-only]', ['--generation', 'read']],
  'two devices': ['[two-devices]', ['--devices', '2']],
  'limits': ['[limits]', ['--max-qp', '2', '--max-ah', '2', '--max-mr', '2']],
}
  test(f'efasim @name@', efasim, args: [run[1], '--', efasim_test, run[0]], kwargs: in_efasim_suite)
endforeach

efasim_probe = executable('efasim-probe', 'probe.c', c_args: unsanitized + ['-D_GNU_SOURCE'], link_args: unsanitized)
foreach name : ['discovery', 'hosts', 'launcher', 'processes', 'traffic']
  test(
    f'efasim @name@',
    find_program(f'./@name@'),
    kwargs: in_efasim_suite + {'is_parallel': true, 'depends': [efasim, efasim_probe, efasim_test]},
  )
endforeach
benchmark(
  'efasim speed',
  with_prefix,
  args: ['SRD_FABTESTS', files('speed')],
  env: in_efasim_suite['env'],
  depends: efasim,
  suite: 'efasim',
  timeout: 600,
)
test('efasim ibv_devinfo', find_program('./devinfo'), kwargs: in_efasim_suite)
foreach name, args : {
  'device on a newer rdma-core': ['SRD_LIBFABRIC', files('with-libraries'), efasim_test],
  'ibv_devinfo on a newer rdma-core': ['SRD_LIBFABRIC', files('devinfo')],
  'fi_pingpong': ['SRD_LIBFABRIC', files('pingpong')],
  'fabtests without RDMA': ['SRD_FABTESTS', files('fabtests'), 'none'],
  'fabtests with read': ['SRD_FABTESTS', files('fabtests'), 'read'],
  'fabtests with write': ['SRD_FABTESTS', files('fabtests'), 'write'],
  'Open MPI 5': ['SRD_OPENMPI5', files('mpi')],
}
  test(f'efasim @name@', with_prefix, args: args, kwargs: in_efasim_suite)
endforeach
