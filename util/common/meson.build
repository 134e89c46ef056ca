# Installed programs find their libraries by a relative path, so that a prefix can be moved.
libdir_from_bindir = run_command(
  'realpath', '--canonicalize-missing', '--no-symlinks',
  '--relative-to', get_option('prefix') / get_option('bindir'),
  get_option('prefix') / get_option('libdir'),
  check: true,
).stdout().strip()

tool_common = declare_dependency(
  include_directories: [include_directories('..'), provider_include],
  compile_args: '-DSRD_LIBDIR_FROM_BINDIR="@0@"'.format(libdir_from_bindir),
  dependencies: tool_libraries,
)
