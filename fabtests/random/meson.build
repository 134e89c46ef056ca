# ThreadSanitizer does not let a program have an operator new of its own.
can_replace_new = get_option('b_sanitize') != 'thread'

random_calls = executable(
  'srd-random-calls',
  'allocations.cpp',
  'main.cpp',
  'party.cpp',
  dependencies: [libfabric, threads],
  export_dynamic: true,
  override_options: ['optimization=0'],
  build_by_default: can_replace_new,
)
foreach device : can_replace_new ? ['shm', 'udp'] : []
  env = behaviour_env + behaviour_configurations[device] + {'FI_SRD_TIMEOUT_MS': '1000'}
  test('random-calls-' + device, random_calls, env: env, depends: provider, suite: 'behaviour', timeout: 200)
endforeach
if can_replace_new and efa_found and not is_disabler(efasim)
  test(
    'random-calls-efa',
    efasim,
    args: ['--timeout-ms', '500', '--', random_calls, '12'],
    suite: 'extended',
    kwargs: efa_test + {'env': efa_env + {'FI_SRD_TIMEOUT_MS': '1000'}},
  )
endif
