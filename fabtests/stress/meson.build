# The ranks make and check every byte, so they are optimised. The command line is not worth it.
stress_dependencies = [libfabric, tool_common]
stress = executable(
  'srd-stress',
  'main.cpp',
  link_with: static_library(
    'stress',
    'job.cpp',
    'port.cpp',
    'rank.cpp',
    include_directories: public_include,
    dependencies: stress_dependencies,
    override_options: ['optimization=2'],
  ),
  dependencies: [stress_dependencies, core],
  override_options: ['optimization=0'],
)

# Short forms of the runs in docs/testing.md.
foreach run : [
  ['stress', 'shm all-to-all --ranks 16 --rounds 2'],
  ['stress', 'shm kill --runs 5 --at-once'],
  ['stress', 'udp kill --runs 3 --at-once --timeout-ms 2000'],
  ['extended', 'udp all-to-all --ranks 16 --rounds 2'],
  ['extended', 'bridge=4 all-to-all --rounds 10'],
  ['extended', 'silent kill --timeout-ms 1500 --pause-ms 10'],
  ['extended', 'udp compute --timeout-ms 1000 --pause-ms 10'],
  ['extended', 'faulty soak --seconds 4 --timeout-ms 2000 --pause-ms 10 --ranks 5'],
]
  test(
    'stress ' + run[1],
    find_program('./run'),
    args: run[1].split(),
    env: {'SRD_BUILD': meson.project_build_root(), 'IPATH_NO_BACKTRACE': '1'},
    depends: [provider, stress],
    suite: run[0],
    timeout: 180,
  )
endforeach
