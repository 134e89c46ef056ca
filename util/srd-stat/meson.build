# It mostly sleeps, so optimising it would only slow the build.
srd_stat = executable(
  'srd-stat',
  'json.cpp',
  'main.cpp',
  'processes.cpp',
  'report.cpp',
  'text.cpp',
  dependencies: [core, tool_common],
  override_options: ['optimization=0'],
  install: true,
)
install_man('../../docs/man/srd-stat.1')
