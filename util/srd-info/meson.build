# It runs once, so optimising it would only slow the build.
srd_info = executable(
  'srd-info',
  'host.cpp',
  'json.cpp',
  'main.cpp',
  'open.cpp',
  'path.cpp',
  'prober.cpp',
  efa_found ? 'self_test.cpp' : 'self_test_absent.cpp',
  'survey.cpp',
  'text.cpp',
  dependencies: [core, verbs, tool_common, libdl],
  override_options: ['optimization=0'],
  install: true,
)
install_man('../../docs/man/srd-info.1')
