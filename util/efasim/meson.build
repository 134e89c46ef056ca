# Only the headers are used: the emulator sits beneath whichever libibverbs a command loads.
efasim_verbs = dependency('libibverbs', required: false, include_type: 'system')
if not efasim_verbs.found() or not cpp.has_header_symbol('infiniband/efadv.h', 'efadv_create_cq', dependencies: efasim_verbs)
  efasim = disabler()
  subdir_done()
endif
efasim_headers = [
  efasim_verbs.partial_dependency(compile_args: true, includes: true),
  core.partial_dependency(compile_args: true, includes: true),
]

# The library is loaded into every program of a launch, and most of those have no sanitizer's runtime.
unsanitized = get_option('b_sanitize') == 'none' ? [] : ['-fno-sanitize=all']

# We take only some of the core's files, and have a log.cpp of our own.
wire_sources = []
foreach source : core_sources
  path = '@0@'.format(source).split('/')
  if path[-2] in ['base', 'device', 'udp'] and path[-1] != 'log.cpp' or path[-1] == 'sealed_memory.cpp'
    wire_sources += source
  endif
endforeach
if unsanitized.length() == 0 and by_file
  efasim_wire = static_library(
    'efasim-wire',
    objects: core_library.extract_objects(wire_sources),
    dependencies: sodium,
  )
else
  efasim_wire = static_library(
    'efasim-wire',
    wire_sources,
    cpp_args: unsanitized,
    dependencies: [efasim_headers, sodium],
    cpp_pch: '../../prov/base/pch/standard.hpp',
    override_options: ['unity=off'],
    pic: true,
  )
endif

subdir('emulator')
host_sources = files('host/attributes.cpp', 'host/config.cpp', 'host/ledger.cpp', 'host/profile.cpp', 'host/program.cpp')
efasim_arguments = unsanitized + ['-DEFASIM_PRELOAD="libefasim.so"']

# It has its own C++ runtime, so as not to displace a newer one that the command needs.
efasim_preload = shared_library(
  'efasim',
  'hooks/exec.cpp',
  'hooks/files.cpp',
  'hooks/folders.cpp',
  'hooks/host_names.cpp',
  'hooks/netlink.cpp',
  'hooks/overlay.cpp',
  'host/log.cpp',
  host_sources,
  emulator_sources,
  # The macros would rename or wrap the functions that the hooks define.
  cpp_args: efasim_arguments + ['-U_FORTIFY_SOURCE', '-U_FILE_OFFSET_BITS'],
  dependencies: [efasim_headers, threads, libdl],
  link_with: efasim_wire,
  link_args: unsanitized + [
    '-static-libstdc++',
    '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  ],
  link_depends: 'exports.map',
  gnu_symbol_visibility: 'inlineshidden',
  install: true,
  install_dir: get_option('libdir') / 'efasim',
)

# Mostly library templates that run once, so optimising it only slows the build.
efasim = executable(
  'efasim',
  'launcher/directory.cpp',
  'launcher/environment.cpp',
  'launcher/faults.cpp',
  'launcher/main.cpp',
  'launcher/network.cpp',
  'launcher/options.cpp',
  'launcher/process.cpp',
  'launcher/report.cpp',
  'launcher/supervisor.cpp',
  'launcher/sysfs.cpp',
  host_sources,
  cpp_args: efasim_arguments,
  dependencies: [efasim_headers, tool_common],
  link_with: efasim_wire,
  link_args: unsanitized,
  link_depends: efasim_preload,
  override_options: ['optimization=0'],
  install: true,
)
install_man('../../docs/man/efasim.1')
