test_include = include_directories('.')
if catch2.version().version_compare('>=3')
  catch = declare_dependency(
    dependencies: catch2,
    compile_args: '-DSRD_CATCH2_V3',
    include_directories: test_include,
  )
else
  # Catch2 2's main() is slow to compile, and some distributions have done that for us.
  catch_main = cpp.find_library('Catch2WithMain', required: false)
  if not catch_main.found() or not cpp.links('', dependencies: catch_main, name: 'Catch2 main')
    catch_main = declare_dependency(
      link_with: static_library(
        'catch-main',
        'support/catch_main.cpp',
        dependencies: catch2,
        override_options: ['optimization=0', 'debug=false'],
      ),
    )
  endif
  catch = declare_dependency(dependencies: [catch2, catch_main], include_directories: test_include)
endif
catch = declare_dependency(
  dependencies: catch,
  link_whole: static_library(
    'catch-skips',
    'support/catch_skips.cpp',
    dependencies: catch,
    override_options: ['optimization=0', 'debug=false'],
  ),
)
skips_test = executable('skips-test', 'support/skips_test.cpp', dependencies: catch, override_options: ['optimization=0'])
test('skips are counted', find_program('support/check-skips'), args: skips_test, suite: 'tools')
catch_pch = unity ? [] : meson.current_source_dir() / 'pch/tests.hpp'

# The simulated network is optimised even for tests that are not.
simulation = declare_dependency(
  link_with: static_library('simulation', 'support/simulation.cpp', dependencies: core),
  include_directories: test_include,
  dependencies: core,
)

unit = executable(
  'srd-unit',
  'base/biased_lock_test.cpp',
  'base/settings_test.cpp',
  'base/structures_test.cpp',
  'device/naming_test.cpp',
  'device/no_loss_suite.cpp',
  'device/queue_pair_suite.cpp',
  'device/ring_test.cpp',
  'device/shm/bell_test.cpp',
  'device/shm/copying_test.cpp',
  'device/shm/handshake_test.cpp',
  'device/shm/hanging_test.cpp',
  'device/shm/ipc_windows_test.cpp',
  'device/shm/link_test.cpp',
  'device/udp/hosts_test.cpp',
  'device/udp/latency_test.cpp',
  'device/udp/loans_test.cpp',
  'device/udp/network_test.cpp',
  'device/udp/rails_test.cpp',
  'device/udp/shortage_test.cpp',
  'device/udp/windows_test.cpp',
  'fuzz/input_test.cpp',
  'memory/huge_mapping_test.cpp',
  'memory/mapping_check_test.cpp',
  'memory/regions_test.cpp',
  'memory/registration_cache_test.cpp',
  'memory/staging_test.cpp',
  'progress/counter_test.cpp',
  'progress/worker_test.cpp',
  'rdm/atomics_test.cpp',
  'rdm/channel_test.cpp',
  'rdm/closing_test.cpp',
  'rdm/endpoint_test.cpp',
  'rdm/growth.cpp',
  'rdm/receiver_test.cpp',
  'rdm/sender_test.cpp',
  'rdm/stat_server_test.cpp',
  'rdm/tables_test.cpp',
  'rdm/target_test.cpp',
  'rdm/transfer_test.cpp',
  efa_found ? ['device/efa/allowance_test.cpp', 'device/efa/delivery_test.cpp', 'device/efa/label_test.cpp', 'device/efa/packet_buffers_test.cpp', 'device/efa/link_test.cpp'] : [],
  dependencies: [catch, simulation, io_uring_registrar, verbs],
  cpp_pch: catch_pch,
  override_options: ['optimization=0'],
)
test('unit', unit, args: '~[threads]~[efa]~[growth]', suite: 'unit', timeout: 120)
test('unit-threads', unit, args: '[threads]', suite: ['unit', 'threads'], timeout: 120)
# ThreadSanitizer does not let a program have an operator new of its own.
can_replace_new = get_option('b_sanitize') != 'thread'
if can_replace_new
  shortage = executable(
    'srd-shortage',
    'device/udp/memory_test.cpp',
    'rdm/shortage_test.cpp',
    'simulation/allocation.cpp',
    dependencies: [catch, simulation],
    override_options: ['optimization=0'],
  )
  test('shortage', shortage, suite: 'unit', timeout: 120)
endif
count_growth = find_program('support/count-growth')
if get_option('b_sanitize') == 'none'
  test('growth', count_growth, args: unit, suite: 'costs', timeout: 120)
else
  test('growth', skip, args: 'valgrind cannot run a sanitized program', suite: 'costs')
endif
subdir('efasim')
subdir('manual')
subdir('simulation')
subdir('tools')
subdir('fuzz')
