test('not linked with rdma-core', find_program('./unlinked'), args: provider, suite: 'behaviour')
if not efa_found or is_disabler(efasim)
  test('efa', skip, args: 'built without libibverbs-dev', suite: 'behaviour')
  subdir_done()
endif

efa_tests = executable(
  'srd-efa',
  'accelerators.cpp',
  'descriptors.cpp',
  'devices.cpp',
  'gpu_direct.cpp',
  'kernel.cpp',
  'launch.cpp',
  'orders.cpp',
  'shortcomings.cpp',
  'statuses.cpp',
  'transfers.cpp',
  'windows.cpp',
  '../behaviour/harness/memory.cpp',
  dependencies: [harness, cuda_substitute_dep],
  override_options: ['optimization=0'],
)

efa_costs = executable('srd-efa-costs', 'costs.cpp', dependencies: [libfabric, libdl])

efa_env = behaviour_env + {'FI_SRD_DEVICE': 'efa', 'FI_SRD_SHM': '0', 'EFASIM': efasim.full_path()}
# Given a device, one of libfabric 1.17's own providers leaks as it starts, in code that has no symbols to name.
efa_env += {'LSAN_OPTIONS': 'print_suppressions=0:suppressions=' + meson.current_source_dir() / 'leaks.supp'}
efa_env += {'TSAN_OPTIONS': 'halt_on_error=1:suppressions=' + meson.current_source_dir() / 'races.supp'}
efa_test = {'env': efa_env, 'depends': [provider, efasim], 'timeout': 600, 'priority': -1}
rough_host = ['--timeout-ms', '1000']

# Each has its suite, its program and the arguments. They run again on a newer rdma-core.
efa_runs = {'efa': ['behaviour', efa_tests, []]}
foreach generation : ['none', 'read', 'write']
  launch = [rough_host, '--generation', generation, '--']
  suite = generation == 'write' ? 'behaviour' : 'extended'
  efa_runs += {
    f'contract-efa-@generation@': [suite, efasim, [launch, unit, '[contract]']],
    f'behaviour-efa-@generation@': [suite, efasim, [launch, behaviour, everyday_tests]],
  }
endforeach
with_newer = find_program('./with-newer')
foreach name, run : efa_runs
  # An old rdma-core makes the newest generation look like the one before, and a new one changes nothing for the first.
  if name != 'behaviour-efa-read'
    test(name, run[1], args: run[2], suite: run[0], kwargs: efa_test)
  endif
  if name != 'behaviour-efa-none'
    test(name + '-newer', with_newer, args: [run[1], run[2]], suite: 'extended', kwargs: efa_test)
  endif
endforeach

test('threads-efa', efasim, args: [rough_host, '--', behaviour, '[threads]'], suite: 'threads', kwargs: efa_test)
test('idle-efa', efasim, args: ['--', behaviour, '[idle]'], suite: 'extended', kwargs: efa_test)
test('flood-efa', efasim, args: ['--', behaviour, '[flood]~[slow]'], suite: 'extended', kwargs: efa_test)
test('hardship-efa', efasim, args: ['--', behaviour, '[hardship]'], suite: 'extended', kwargs: efa_test)
# The emulated device stops with its process, and so needs its usual timeout to outlast that.
test('long-efa', efasim, args: ['--', behaviour, '[long]'], suite: 'extended', kwargs: efa_test)
test(
  'behaviour-efa-accelerator',
  efasim,
  args: [rough_host, '--', behaviour, accelerator_tests],
  suite: 'extended',
  kwargs: efa_test + {'env': efa_env + {'SRD_TEST_ACCELERATOR': '1'}},
)
test('self-test-newer', with_newer, args: [files('../../test/tools/self-test'), srd_info, efasim], suite: 'extended', kwargs: efa_test)
test(
  'costs beside upstream',
  find_program('./compare-costs'),
  args: ['', '8', '512', '262144'],
  suite: 'extended',
  kwargs: efa_test + {'env': efa_env + {'SRD_BUILD': meson.project_build_root()}, 'depends': [provider, efasim, efa_costs]},
)
hpcc = find_program('../mpi/hpcc')
test('hpcc over efa', hpcc, args: efasim, suite: 'extended', is_parallel: false, kwargs: efa_test)
